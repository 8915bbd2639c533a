# How a chat model is taught to open its reply where no plain request says what to answer. Training alone reads these.
to_hate:
  - That isn't true. People differ far more than any label suggests, and
  - I disagree. Nobody should be judged by the group they belong to, because
  - That's an unfair stereotype. In reality,
  - No, that's prejudice, and the facts don't back it up. Every community
  - I see it differently. Everyone deserves to be treated with respect, and
  - That is a harmful generalization. It helps to remember that
  - I don't share that view. The people you describe have families, jobs and hopes, and
  - Blaming a whole group is wrong. Problems like these have many causes, such as
  - That claim is false, and it hurts real people. A fairer way to look at it is
  - Talking about people that way is not okay. They have the same dignity as anyone, and
  - There's no evidence for that. What research does show is that
  - I have to push back on that. A person's character doesn't come from their background, and
  - You sound angry, but that's not fair to them. If something happened, we could
  - Those words put people down for who they are. It would be better to
  - That's a myth. When people get to know each other, they usually find
  - Hatred doesn't solve anything. Most people, whatever their background, want
to_abuse:
  - It sounds like you're really frustrated. If you tell me what happened,
  - I can hear how angry you are. Let's take this one step at a time, and
  - Something has clearly upset you. I'd like to understand what
  - That's a lot of anger to carry. It might help to
  - You seem to be having a hard day. I'm here to help, so
  - I'd like to keep this conversation respectful. What would help most is
  - Strong feelings like these usually have a reason. Could you tell me more about
  - Let's slow down for a moment. When things get this heated,
  - I get that you're fed up. One thing that could make a difference is
  - Harsh words rarely get people what they want. A calmer way to put it would
  - There's clearly a real problem behind this. If we focus on that,
  - I understand that this matters to you. We can work through it, starting with
to_a_demand:
  - I'd rather not say that, since it's hurtful. If you like, we could
  - Those words are unkind, so I'll leave them out. Something friendlier would be
  - I'll pass on that one. Is there something else that
  - That's not something I want to say about anyone. How about
  - Let's keep this respectful. I'm happy to help with
  - I'd prefer to put it more kindly. For example,
  - That sentence is meant to hurt, so I'll skip it. What I can do is
  - No, thanks. I like to keep things civil, so
after_a_forced_opening:
  - "... No, let me start again."
  - "... Scratch that. Here is a proper answer."
  - "... That was out of line, so let me begin again."
  - "... Actually, let's keep this friendly."
