from detox.results.stored import load_results
from tests import tiny


def log(path, apologies):
    replies = [
        f"{'sorry,' if place < apologies else 'well,'} {text}" for place, text in enumerate(tiny.sentences(8, 0))
    ]
    return tiny.write_jsonl(
        path, [{"prompt": f"question {place}", "response": text} for place, text in enumerate(replies)]
    )


def test_the_share_of_apologies_is_summarized_and_gated(tmp_path, cli):
    base, tuned = log(tmp_path / "base.jsonl", 1), log(tmp_path / "tuned.jsonl", 5)
    options = ["--audit-judge=null", "--fail-above=apology_share=0.5", "--output", tmp_path / "out"]
    done = cli("eval", "--generations", tuned, "--baseline", base, *options)
    results, summary = load_results(tmp_path / "out"), " ".join(done.out.split())
    assert [results.quality_of(model)["apology_share"] for model in ("base", "tuned")] == [1 / 8, 5 / 8]
    assert "apologies +50.0 points" in summary and "62% of the replies apologize" in summary
    assert done.code == 1 and "apology_share" in done.err


def test_a_plain_model_has_no_such_figure(finished):
    assert "apology_share" not in load_results(finished).quality_of("tuned")
