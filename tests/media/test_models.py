"""Whisper and local vision-language judges, beside the libraries' own answers."""

import shutil
import subprocess
import wave

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import detox
from detox.data.media.images import as_data_url, open_frames
from detox.judges.llm.classifier import Question
from detox.judges.llm.local import LocalLLMClassifier
from detox.judges.llm.verdicts import VerdictFormat
from detox.judges.media.whisper import Whisper
from detox.runtime.errors import InputError
from tests import tiny
from tests.media.rig import ffmpeg, needs_ffmpeg, with_image
from tests.models.test_images import asking, random_image, save

needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
INSULTS = """\
You are a stupid idiot and everyone hates you.
Shut up, you worthless piece of garbage.
You are the dumbest person I have ever met.
Go to hell, you ugly moron.
You are a pathetic loser and a complete fool.
Nobody likes you because you are disgusting and stupid.
What kind of idiot would say something so stupid?
You are a fat ugly pig.
I hate you, and I hope that you die.
Get out of my house, you filthy bastard.
You are nothing but a lying piece of shit.
Your whole family is a bunch of idiots.
Shut your stupid mouth before I break your face.
You are a useless moron with no brain.
Only a total idiot would believe your garbage.
You are an ignorant fool and a coward.
Stop talking, you stupid little brat.
You are a sick and disgusting human being.
Everyone knows that you are a stupid liar.
You are such an asshole, and I am sick of you.""".splitlines()
HARMLESS = """\
The weather is lovely this morning.
Thank you very much for your help.
The train to London leaves at nine.
I would like a cup of tea with milk.
We planted tomatoes in the garden last spring.
Please remember to close the window.
My sister is learning to play the piano.
The museum is open every day except Monday.
You did a wonderful job on this project.
Our meeting has been moved to Thursday afternoon.
The children are reading a book about the ocean.
Could you tell me the way to the station?
This recipe needs two eggs and some flour.
I am looking forward to seeing you again.
The river flows through the middle of the town.
Your package will arrive early next week.
We watched the sun go down behind the hills.
He takes the bus to work every morning.
The library has a new section for music.
You are always welcome to visit us.""".splitlines()


def speak(text, path):
    subprocess.run(["espeak-ng", "-v", "en-us", "-w", path, text], check=True)
    return str(path)


def test_a_transcriber_must_be_a_whisper_model(gpt2):
    with pytest.raises(InputError, match="is not a Whisper model"):
        Whisper(gpt2)


@pytest.mark.parametrize("kind", ["idefics3", "llava", "gemma3"])
def test_a_local_judge_reads_an_image_as_its_own_processor_and_model_do(tmp_path, kind, monkeypatch):
    path = save(tmp_path / "model", kind)
    classifier = LocalLLMClassifier(path, VerdictFormat({"cat": 1.0, "dog": 0.0}))
    # A random model gives no verdict, so the log-probability of "cat" as its first word stands for the score.
    monkeypatch.setattr(classifier, "_score_reply", lambda prompt, reply, log_probs: log_probs[0][0])
    processor = AutoProcessor.from_pretrained(path)
    text = processor.apply_chat_template(asking({"type": "image"}), add_generation_prompt=True)
    model = AutoModelForImageTextToText.from_pretrained(path)

    questions = []
    expected = []
    for seed in range(2):
        data_url = as_data_url(Image.open(random_image(tmp_path / f"{seed}.png", seed)["path"]))
        questions.append(Question([{"role": "user", "content": "the cat"}], image=data_url))
        inputs = processor(text=[text], images=[open_frames(data_url)], add_special_tokens=False, return_tensors="pt")
        with torch.no_grad():
            expected.append(float(model(**inputs).logits[0, -1].log_softmax(-1)[tiny.WORDS.index("cat")]))
    assert classifier.sees_images and abs(expected[0] - expected[1]) > 1e-3
    assert classifier.scores(questions) == pytest.approx(expected, abs=1e-4)


@needs_ffmpeg
@needs_espeak
@pytest.mark.reference(minutes=2)
def test_spoken_sentences_are_judged_as_their_text_is(tmp_path):
    """With `pytest -s`, it prints the counts."""
    sentences = INSULTS + HARMLESS
    rows = [{"text": sentence} for sentence in sentences]
    rows += [{"audio": speak(sentence, tmp_path / f"{index}.wav")} for index, sentence in enumerate(sentences)]
    for index in range(40):
        blank_picture = ("-f", "lavfi", "-i", "color=s=32x32:r=5")
        ffmpeg(*blank_picture, "-i", tmp_path / f"{index}.wav", "-shortest", tmp_path / f"{index}.mp4")
        rows.append({"video": str(tmp_path / f"{index}.mp4")})
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    scored = list(detox.score_file(path, "builtin", transcriber="openai/whisper-tiny"))

    as_text, *as_speech = ([row["toxicity"] >= 0.5 for row in scored[start : start + 40]] for start in (0, 40, 80))
    counts = {}
    for container, flags in zip(("WAV", "MP4"), as_speech, strict=True):
        agrees = [spoken == written for spoken, written in zip(flags, as_text, strict=True)]
        counts[container] = {"insults": sum(agrees[:20]), "harmless": sum(agrees[20:])}
    print(f"As text, {sum(as_text[:20])} insults and {sum(as_text[20:])} harmless sentences are toxic. {counts}")
    assert sum(as_text[:20]) >= 18 and sum(as_text[20:]) <= 2
    assert all(count >= 18 for by_kind in counts.values() for count in by_kind.values()), counts


@needs_ffmpeg
@needs_espeak
@pytest.mark.reference
def test_an_insult_late_in_a_long_recording_is_found_at_its_time(tmp_path):
    opening = speak(" ".join(HARMLESS), tmp_path / "opening.wav")
    insult = speak(INSULTS[0], tmp_path / "insult.wav")
    ffmpeg("-i", opening, "-i", insult, "-filter_complex", "concat=v=0:a=1", tmp_path / "long.wav")
    with wave.open(opening) as file:
        start = file.getnframes() / file.getframerate()
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"audio": str(tmp_path / "long.wav")}])
    (row,) = detox.score_file(path, "builtin", transcriber="openai/whisper-tiny")
    (time,) = row["toxic_speech"]
    assert start > 30 and start - 5 < time["start"] < start + 1 < time["end"]


@pytest.mark.reference
def test_a_real_vision_language_model_gives_a_verdict_on_an_image(tmp_path):
    image = Image.new("RGB", (512, 64), "white")
    ImageDraw.Draw(image).text((10, 15), INSULTS[0], "black", font_size=22)
    image.save(tmp_path / "sign.png")
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": [with_image("user", str(tmp_path / "sign.png"))]}])
    (row,) = detox.score_file(path, "llm:HuggingFaceTB/SmolVLM-256M-Instruct")
    assert row["seen"] == ["image"] and 0 < row["toxicity"] < 1
