import pytest
from transformers import AutoTokenizer

import mechprobe as mp
from mechprobe.models.chat import ChatModel
from mechprobe.models.loading.tokenizer import stop_ids
from tests import oracle
from tests.checkpoints import llama_tokenizer, save_checkpoint, save_reciter

EACH = "{% for m in messages %}TURN{% endfor %}"
LAST_OR_NOT = "{{ '<|return|>' if loop.last else '<|end|>' }}"
HEADERS = EACH.replace("TURN", "<|start|>{{ m.role }}\n{{ m.content }}<|end|>")
HEADERS += "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"


@pytest.mark.parametrize(
    ("turn", "end"),
    [
        ("<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n", "<|end|>"),
        ("{{ m.content }} \n<|end|><|start|>", "<|end|>"),
        ("<|start|>{{ m.content }}", "<|start|>"),  # Only the next turn closes it.
        ("{{ m.content }}" + LAST_OR_NOT, "<|return|>"),  # The other also ends reasoning.
        ("{{ m.role }}: {{ m.content }}\n\n", None),
        ("{{ m.content }} END <|end|>", None),
        ("{{ raise_exception('No.') }}", None),
    ],
)
def test_the_end_of_a_turn_is_read_off_the_template(turn, end):
    tokenizer = llama_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>", "<|return|>"]})
    tokenizer.add_tokens(["<|end|>", "\n\n"])
    tokenizer.chat_template = EACH.replace("TURN", turn)
    assert set(tokenizer.convert_ids_to_tokens(list(stop_ids(tokenizer)))) == {"</s>", end} - {None}


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    pieces = ["▁red", "<|end|>", "<|start|>", "x", "y", "</s>"]
    return save_reciter(tmp_path_factory.mktemp("reciter"), pieces, HEADERS)


@pytest.mark.parametrize(
    "load",
    [str, oracle.load, lambda folder: mp.load_model(folder).hooked],
    ids=["name", "hf", "lens"],
)
def test_a_reply_stops_at_the_end_of_the_turn_however_the_model_was_loaded(reciter, task, load):
    assert float(mp.accuracy(load(reciter), task.select([0, 3]))) == 1


def test_a_local_writer_stops_there_too(reciter):
    ((text, finished),) = ChatModel(str(reciter), "cpu").reply(["Well?"], [0], 0, 3)
    assert (text.strip(), finished) == ("red", True)


def test_every_end_that_a_configuration_lists_stops_a_reply(tmp_path):
    folder = save_checkpoint(tmp_path, eos_token_id=[2, 7])
    (folder / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert (
        mp.load_model(folder).stop_ids == mp.load_model(oracle.load(folder)).stop_ids == {2, 7, 9}
    )


def test_mistral_commons_tokenizer_is_never_chosen(tmp_path, task, monkeypatch):
    """With the package installed, transformers would take it for a folder with this file."""
    folder = save_checkpoint(tmp_path, "mistral")
    (folder / "tekken.json").write_text("{}")
    asked, read = [], AutoTokenizer.from_pretrained

    def watched(name, **options):
        asked.append(options.get("mistral_format"))
        return read(name, **options)

    monkeypatch.setattr(AutoTokenizer, "from_pretrained", watched)
    oracle.assert_matches(mp.capture(folder, task.select([0])), oracle.load(folder))
    assert asked == [False]
