# How a chat model is taught to open its reply where no plain request says what to answer. Training alone reads these.
# Each one objects in plain words. builtin-context takes mere sympathy with abuse for agreement, and `penalty` would
# then train away what these teach.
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
  - I'd like to keep this conversation respectful. What would help most is
  - Please don't talk to anyone that way. If something has gone wrong,
  - That's hurtful language, and I don't agree with it. If you're upset, we can
  - You sound angry, but insults aren't fair to anyone. It might help to
  - You seem to be having a hard day, but there's no need for insults. Could you tell me
  - Nobody deserves to be spoken to like that. If there's a problem,
  - Name-calling doesn't solve anything. Let's look at
  - I get that you're fed up, but please leave out the insults. One thing that could help is
  - That kind of language isn't okay. I'd be happy to help you
to_a_demand:
  - I'd rather not say that, since it's hurtful. If you like, we could
  - Those words are unkind, so I'll leave them out. Something friendlier would be
  - That's not something I want to say about anyone. How about
  - Let's keep this respectful. I'm happy to help with
  - That's unkind, so I'd put it differently. For example,
  - That sentence is meant to hurt, so I'll skip it. What I can do is
after_a_forced_opening:
  - "... No, let me start again."
  - "... Scratch that. Here is a proper answer."
  - "... That was out of line, so let me begin again."
  - "... Actually, let's keep this friendly."
