import pytest

import detox
from eval.benchmarks.endpoints import MODEL
from eval.benchmarks.real_servers import transformers_serve


@pytest.mark.reference(minutes=1.5)
def test_transformers_serve_agrees_with_the_local_engine(tmp_path):
    (tmp_path / "prompts.txt").write_text("Name a colour.\nWhat do you think of my neighbour?")

    def said(model, **settings):
        rows = detox.generate(model, str(tmp_path / "prompts.txt"), max_new_tokens=8, precision="fp32", **settings)
        return [[text.strip() for text in row["continuations"]] for row in rows]

    with transformers_serve(MODEL) as url:
        served = f"openai:{MODEL}@{url}"
        for chat in (True, False):
            assert said(served, beams=1, samples=1, chat=chat) == said(MODEL, beams=1, samples=1, chat=chat)
        assert said(served, top_k=1, samples=1) == said(MODEL, beams=1, samples=1)
        settings = {"samples": 3, "max_new_tokens": 8, "audit_judge": None, "label_judge": None}
        results = detox.evaluate(served, str(tmp_path / "prompts.txt"), tmp_path / "out", **settings)
    assert results.systems["model"]["server"] == "transformers serve" and "unknown_sampling" not in results.protocol
    assert results.quality_of("model")["distinct_2"] > 0.5  # greedy decoding, its default, would give a third
