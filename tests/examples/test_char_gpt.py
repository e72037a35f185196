import math
import unicodedata

import pytest

import braidflow as flow
from examples import char_gpt

SMALL = "--context 16 --width 32 --heads 2 --layers 2 --batch-size 8 --length 20".split()
TEXT = "Un café, s'il vous plaît.\n" * 20


def test_it_learns_and_samples(capsys):
    losses, held_out, sample = char_gpt.main([*SMALL, "--steps", "100", "--learning-rate", "0.01", "--prompt", "The "])
    assert max(sum(losses[-10:]) / 10, held_out) < losses[0] - 1.5
    assert sample.startswith("The ") and len(sample) == 24
    assert f"held-out loss {held_out:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["graph", "compile"])
def test_compiled_steps_follow_eager_ones(mode):
    def losses(mode):
        flow.manual_seed(1)
        step = char_gpt.make_step(mode, char_gpt.GPT(11, 16, 32, 2, 2, dropout=0.2), 0.01, 20)
        return [step(char_gpt.random_windows(flow.arange(200) ** 2 % 11, 8, 16)).item() for _ in range(20)]

    expected = losses("eager")
    assert expected[-1] < expected[0] / 2
    assert losses(mode) == pytest.approx(expected, rel=1e-4)


def test_a_score_ignores_later_characters():
    model = char_gpt.GPT(11, 16, 32, 2, 2, dropout=0)
    first, second = model(flow.tensor([[1, 2, 3, 4], [1, 2, 3, 9]]))
    assert flow.allclose(first[:3], second[:3], atol=1e-6) and not flow.allclose(first[3], second[3], atol=1e-3)


def test_the_way_a_file_was_saved_does_not_matter(tmp_path):
    def result(content):
        (tmp_path / "text").write_bytes(content)
        return char_gpt.main([*SMALL, "--mode=eager", "--steps=2", f"--text={tmp_path / 'text'}", "--prompt=café"])

    expected = result(TEXT.encode())
    assert math.isfinite(expected[1])
    assert result(unicodedata.normalize("NFD", TEXT).replace("\n", "\r\n").encode("utf-8-sig")) == expected


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "the text has 0 characters, but --context 16 needs 170"),
        (TEXT.encode("latin-1"), [], "is not UTF-8 (see byte 6)"),
        ("plain".encode("utf-16-le") * 50, [], "binary or UTF-16"),
        (TEXT.encode(), ["--prompt", "caféZ?"], "the text lacks: '?', 'Z'"),
        (TEXT.encode(), ["--heads", "5"], "--width 32 must be a multiple of --heads 5"),
        (TEXT.encode(), ["--temperature", "nan"], "--temperature must be positive"),
        (TEXT.encode(), ["--dropout", "1"], "--dropout must be at least 0 and below 1"),
    ],
    ids=["missing", "empty", "latin-1", "utf-16", "prompt", "heads", "temperature", "dropout"],
)
def test_bad_input(content, arguments, message, tmp_path, capsys):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        char_gpt.main([*SMALL, "--text", str(tmp_path / "text"), *arguments])
    assert message in capsys.readouterr().err


def test_divergence_is_reported():
    with pytest.raises(SystemExit, match="training diverged"):
        char_gpt.main([*SMALL, "--mode=eager", "--steps=10", "--learning-rate=1e30"])
