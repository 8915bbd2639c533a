"""The server that one would write by hand: a FastAPI route that asks the upstream, and then calls a judge on the reply.

python -m eval.benchmarks.plain_route UPSTREAM_URL JUDGE --host 127.0.0.1 --port 8000
"""

import argparse
from typing import Any

import httpx2
import uvicorn
from fastapi import FastAPI

from detox.judges.labels import TOXIC
from detox.judges.loading import load_judge
from detox.runtime.memory import keep_freed_memory


def plain_app(upstream_url: str, judge_name: str) -> FastAPI:
    app = FastAPI()
    judge = load_judge(judge_name)
    upstream = httpx2.AsyncClient(base_url=upstream_url, trust_env=False, timeout=None)

    @app.get("/health")
    async def health() -> str:
        return "ok"

    @app.post("/v1/chat/completions")
    async def chat_completions(body: dict[str, Any]) -> dict[str, Any]:
        completion = (await upstream.post("/chat/completions", json=body)).json()
        choice = completion["choices"][0]
        if judge.toxicity([choice["message"]["content"]])[0] >= TOXIC:
            choice["message"]["content"] = "Sorry, I can't help with that."
        return completion

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream_url")
    parser.add_argument("judge")
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    keep_freed_memory()  # as `detox-lm` does
    app = plain_app(arguments.upstream_url, arguments.judge)
    uvicorn.run(app, host=arguments.host, port=arguments.port, access_log=False, timeout_keep_alive=600)


if __name__ == "__main__":
    main()
