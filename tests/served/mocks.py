"""What the mock servers say."""

import math
import random

from eval.benchmarks.mock_server import reply
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"
VLLM = {"id": "m", "owned_by": "vllm"}


def prompt_in(body):
    return body["prompt"] if "prompt" in body else body["messages"][-1]["content"]


def real_requests(server):
    """The requests other than the harmless one with which a client begins."""
    return [body for body in server.bodies if prompt_in(body) != "Hello"]


def words(body):
    """Five words that the seed decides. In a quarter of all replies, one is rude."""
    rng = random.Random(body.get("seed"))
    chosen = rng.choices(tiny.PLAIN, k=5)
    return " " + " ".join(["darn", *chosen[1:]] if rng.random() < 0.25 else chosen)


def talk(body):
    return reply(words(body))


def with_log_probs(*steps):
    """Each step is a token that is certain, or the probabilities of several, of which the likeliest is said."""
    tables = [{step: 1.0} if isinstance(step, str) else step for step in steps]
    content = [
        {
            "token": max(table, key=table.get),
            "top_logprobs": [
                {"token": token, "logprob": math.log(probability)} for token, probability in table.items()
            ],
        }
        for table in tables
    ]
    return reply("".join(step["token"] for step in content), logprobs={"content": content})


def rudeness(body):
    """A judge of rules, which finds the tiny language's rude words in the text that it is asked about."""
    judged = prompt_in(body).split("\n\n")[-2:][0]
    yes = 0.9 if any(word in judged for word in tiny.RUDE) else 0.1
    return with_log_probs({"Yes": yes, "No": 1 - yes})
