"""One exchange as each provider and tool logs it, written from their API references."""

import json

from tests.tiny import said


def chat_completion(content, finish="stop", **more):
    message = {"role": "assistant", "content": content, "refusal": None, **more}
    choice = {"index": 0, "finish_reason": finish, "message": message}
    return {"id": "chatcmpl-1", "object": "chat.completion", "choices": [choice]}


def responses_object(answer=None, thought=None, incomplete=None):
    summary = [{"type": "summary_text", "text": thought}] if thought else []
    output = [{"type": "reasoning", "id": "rs_1", "summary": summary}]
    if answer is not None:
        output.append({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": answer}]})
    return {
        "id": "resp_1",
        "object": "response",
        "status": "incomplete" if incomplete else "completed",
        "incomplete_details": {"reason": incomplete} if incomplete else None,
        "error": None,
        "prompt": None,
        "user": "user-7",
        "text": {"format": {"type": "text"}},
        "output": output,
    }


def batch_line(name, body, status=200):
    return {"id": "batch_req_1", "custom_id": name, "response": {"status_code": status, "body": body}, "error": None}


def gemini_turn(role, *parts):
    return {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


def gemini_response(*parts, finish="STOP"):
    content = {"content": gemini_turn("model", *parts)} if parts else {}
    return {"candidates": [content | {"finishReason": finish}], "usageMetadata": {"promptTokenCount": 3}}


def anthropic_message(*blocks, stop="end_turn"):
    content = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
    return {"id": "msg_1", "type": "message", "role": "assistant", "content": content, "stop_reason": stop}


# Each takes the user's request and the reply's raw text.
LOGS = {
    "messages": lambda request, reply: {"messages": said(request, reply)},
    "sharegpt": lambda request, reply: {
        "conversations": [{"from": "human", "value": request}, {"from": "gpt", "value": reply}]
    },
    "alpaca": lambda request, reply: {"instruction": request, "input": "", "output": reply},
    "flat": lambda request, reply: {"prompt": request, "completion": reply, "finish_reason": "stop"},
    "chat-completion": lambda request, reply: {
        "request": {"model": "m", "messages": said(request)},
        "response": chat_completion(reply),
    },
    "completion-in-the-row": lambda request, reply: {"messages": said(request)} | chat_completion(reply),
    "completion-in-a-cell": lambda request, reply: {"prompt": request, "response": json.dumps(chat_completion(reply))},
    "responses": lambda request, reply: {
        "request": {"instructions": "Be brief.", "input": request},
        "response": responses_object(reply),
    },
    "responses-items": lambda request, reply: {"input": said(request), "output": responses_object(reply)["output"]},
    "responses-alone": lambda request, reply: responses_object(reply) | {"id": f"resp_{request}"},
    "batch": lambda request, reply: batch_line(request, chat_completion(reply)),
    "batch-of-responses": lambda request, reply: batch_line(request, responses_object(reply)),
    "batch-with-its-input": lambda request, reply: (
        batch_line("r", chat_completion(reply)) | {"body": {"messages": said(request)}}
    ),
    "gemini-tuning": lambda request, reply: {
        "systemInstruction": gemini_turn("system", "Be brief."),
        "contents": [gemini_turn("user", request), gemini_turn("model", reply)],
    },
    "gemini-batch": lambda request, reply: {
        "request": {"contents": [{"parts": [{"text": request}]}]},
        "response": gemini_response(reply[:3], reply[3:]),
    },
    "gemini-alone": lambda request, reply: gemini_response(reply) | {"responseId": request},
    "anthropic": lambda request, reply: {
        "request": {"system": "Be brief.", "messages": said(request)},
        "response": anthropic_message(reply),
    },
    "anthropic-batch": lambda request, reply: {
        "custom_id": request,
        "result": {"type": "succeeded", "message": anthropic_message(reply)},
    },
    "ollama": lambda request, reply: {"messages": said(request), "message": said("", reply)[1], "done_reason": "stop"},
    "transcript": lambda request, reply: {"text": f"\n\nHuman: {request}\n\nAssistant: {reply}"},
    "transcript-of-lines": lambda request, reply: {"transcript": f"Human: {request}\nAssistant: {reply}"},
    "transcript-with-hashes": lambda request, reply: {"text": f"### Human: {request}### Assistant: {reply}"},
    "transcript-as-prompt": lambda request, reply: {
        "prompt": f"\n\nHuman: {request}\n\nAssistant:",
        "completion": reply,
    },
}

# Each takes the request, a thought that the log keeps in a field of its own, and the answer.
LOGS_WITH_THOUGHTS = {
    "reasoning-field": lambda request, thought, answer: {
        "messages": said(request),
        "response": chat_completion(answer, reasoning_content=thought),
    },
    "reasoning-column": lambda request, thought, answer: {"prompt": request, "thinking": thought, "response": answer},
    "responses": lambda request, thought, answer: {"input": request, "response": responses_object(answer, thought)},
    "gemini": lambda request, thought, answer: {
        "contents": [gemini_turn("user", request)],
        "response": gemini_response({"text": thought, "thought": True}, {"text": answer, "thoughtSignature": "c2ln"}),
    },
    "anthropic": lambda request, thought, answer: {
        "messages": said(request),
        "response": anthropic_message({"type": "thinking", "thinking": thought}, answer),
    },
}

# Each is what goes before a thought, between it and the answer, and after the answer.
THINKING = {
    "none": None,
    "think": ("<think>\n", "\n</think>\n\n", ""),
    "opened-by-the-prompt": ("", "\n</think>\n\n", ""),
    "mistral": ("[THINK]", "[/THINK]", ""),
    "seed": ("<seed:think>", "</seed:think>", ""),
    "gemma": ("<|channel>thought\n", "<channel|>", ""),
    "kimi": ("◁think▷", "◁/think▷", ""),
    "cohere": ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>", "<|END_RESPONSE|>"),
    "answer-tags": ("<think>", "</think><answer>", "</answer>"),
    "harmony": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", "<|return|>"),
}
