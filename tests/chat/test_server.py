"""The chat server against OpenAI's own client, with a real service behind it."""

import json
import shutil
import urllib.error
import urllib.request
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tests.chat.conftest import Running, write_chat_model
from tests.checkpoints import edit_tensors
from tests.service import Service, wait_until

pytestmark = pytest.mark.slow
PROMPTS = [" ".join(f"w{5 + 7 * n + place}" for place in range(1 + n)) for n in range(8)]


@pytest.fixture(scope="module")
def chats(first, service):
    with Running(first[0], service.address) as running:
        yield running


def expected(model, prompt, **options):
    ids = torch.tensor([[int(word[1:]) for word in prompt.split()] + [4]])
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **{"max_new_tokens": 10} | options)
    return [f"w{token}" for token in tokens[0, ids.shape[1] :].tolist() if token]  # w0 pads, and is not shown


def words(text):
    return [word for word in text.split() if word != "w0"]


def fetch(url, body=None, **headers):
    request = urllib.request.Request(url, body, {"Content-Type": "application/json", **headers})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def test_chats_together_share_their_steps_and_get_their_own_answers(chats, first):
    steps = []
    with ThreadPoolExecutor(8) as pool, chats.server.engine._model.register_forward_hook(lambda *_: steps.append(1)):
        answers = list(pool.map(lambda n: chats.text(PROMPTS[n], max_tokens=60, stream=n % 2 == 1), range(8)))
    assert list(map(words, answers)) == [expected(first[1], prompt, max_new_tokens=60) for prompt in PROMPTS]
    assert 60 <= len(steps) < 8 * 60 / 3


def test_chats_that_overfill_the_cache_wait_their_turn(start, first):
    chats = start(cache_tokens=192)
    # They end at a token, which the scheduler does not know of, and not at their limit.
    settings = {"repetition_penalty": 1.5, "min_new_tokens": 90, "eos_token_id": list(range(40, 96))}
    options = {"max_tokens": 150, "extra_body": {"generation_config": json.dumps(settings)}, "timeout": 60}
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda prompt: chats.text(prompt, **options), PROMPTS))
    assert list(map(words, answers)) == [
        expected(first[1], prompt, max_new_tokens=150, **settings) for prompt in PROMPTS
    ]
    cut = chats.chat("w5 " * 180, max_tokens=100)
    assert (cut.choices[0].finish_reason, cut.usage.total_tokens) == ("length", 192)
    with pytest.raises(openai.BadRequestError, match="192 tokens; --cache-tokens allows from 1 to 191"):
        chats.chat("w5 " * 191)


def test_each_chat_has_its_own_sampling(chats, first):
    settings = [{"temperature": 1.5, "seed": 1}, {"temperature": 1.5, "seed": 2}, {"logit_bias": {"9": 100}}, {}]
    alone = [chats.text(PROMPTS[2], **one) for one in settings]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda one: chats.text(PROMPTS[2], **one), settings)) == alone
    assert len(set(alone)) == 4 and words(alone[2]) == ["w9"] * 10
    torch.manual_seed(1)
    assert words(alone[0]) == expected(first[1], PROMPTS[2], do_sample=True, temperature=1.5)


def test_penalties_are_openais(chats, first):
    def penalise(ids, scores):
        counts = torch.bincount(ids[0, 5:], minlength=96)
        return scores - 0.3 * counts + 0.2 * (counts > 0)

    right = expected(first[1], PROMPTS[3], max_new_tokens=40, logits_processor=[penalise])
    assert right != expected(first[1], PROMPTS[3], max_new_tokens=40)
    assert words(chats.text(PROMPTS[3], max_tokens=40, frequency_penalty=0.3, presence_penalty=-0.2)) == right


@pytest.mark.parametrize("stream", [False, True])
def test_the_stop_string_is_left_out(chats, stream):
    whole = chats.text(PROMPTS[3], max_tokens=30, stream=stream)
    for start, stop in (14, 16), (9, 21), (len(whole) - 9, len(whole)):
        right = whole[: whole.index(whole[start:stop])].strip()
        assert chats.text(PROMPTS[3], max_tokens=30, stop=["no", whole[start:stop]], stream=stream).strip() == right
    assert chats.text(PROMPTS[3], max_tokens=30, stop=whole[-5:] + "?", stream=stream) == whole
    assert chats.chat(PROMPTS[3], max_tokens=30, stop=whole[-9:]).choices[0].finish_reason == "stop"


def test_completions_and_responses(chats, first):
    right, usual = expected(first[1], PROMPTS[3]), {"model": chats.name, "temperature": 0}
    response = chats.api.responses.create(input=PROMPTS[3], max_output_tokens=10, **usual)
    *_, last = chats.api.responses.create(input=PROMPTS[3], max_output_tokens=10, stream=True, **usual)
    assert words(response.output_text) == right
    assert (response.status, last.type) == ("incomplete", "response.incomplete")
    stopped = chats.api.completions.create(prompt=f"{PROMPTS[3]} w4", stop=" ".join(right[3:5]), **usual)
    assert words(stopped.choices[0].text) == right[:3]
    with pytest.raises(openai.BadRequestError, match="logprobs"):
        chats.api.completions.create(prompt="w5", logprobs=0, **usual)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("n", 2),
        ("logprobs", True),
        ("response_format", {"type": "json_object"}),
        ("presence_penalty", 3),
        ("tool_choice", "required"),
        ("reasoning_effort", "low"),
        ("max_tokens", 0),
        ("temperature", -1),
        ("stop", [""]),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(chats, field, value):
    with pytest.raises(openai.BadRequestError) as caught:
        chats.chat("w5", **{field: value})
    assert (caught.value.param, caught.value.type) == (field, "invalid_request_error")


def test_what_clients_say_of_tools_changes_nothing_where_there_are_none(chats):
    assert chats.text("w5", tool_choice="none", parallel_tool_calls=False) == chats.text("w5")
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        chats.chat("w5", tool_choice="none", tools=[{"type": "function", "function": {"name": "f"}}])


def test_errors_have_openais_shape_and_spoil_no_later_chat(chats):
    before, url = chats.text("w5"), f"{chats.url}/v1/chat/completions"
    hello = {"messages": [{"role": "user", "content": "w5"}]}
    for body in (
        *({}, [], {"messages": "w5"}, {"messages": [{"content": "w5"}]}),
        *(
            hello | {"logit_bias": {"100000": 1}},
            hello | {"max_tokens": "many"},
            hello | {"top_p": 7, "temperature": 1},
        ),
        *(hello | {"generation_config": '{"num_beams": 2}'}, hello | {"generation_config": '{"beams": 2}'}),
        hello | {"generation_config": '{"bad_words_ids": 5}'},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
    ):
        status, answer = fetch(url, json.dumps(body).encode())
        assert (status, answer.get("error", {}).get("type")) == (400, "invalid_request_error"), body
    assert fetch(url, b"{")[0] == 400
    assert fetch(f"{chats.url}/reset", b"{}")[1]["error"]["message"] == "Not Found"
    with pytest.raises(openai.NotFoundError) as caught:
        chats.chat("w5", model="another")
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.APIError, match="no token can be chosen"):
        chats.text("w5", logit_bias={"100000": 1}, stream=True)
    assert chats.text("w5", n=1, logprobs=False, response_format={"type": "text"}, user="someone") == before


def test_the_models_name_round_trips(chats):
    (listed,) = chats.api.models.list()
    assert listed.id == chats.name == chats.chat("w5").model == next(iter(chats.chat("w5", stream=True))).model


def test_a_chat_that_is_given_up_leaves_the_batch(chats):
    with chats.chat("w5", max_tokens=1000, stream=True) as stream:
        next(iter(stream))
        (chat,) = wait_until(lambda: list(chats.server.engine._running), 30)
    wait_until(lambda: not chats.server.engine._running, 30)
    assert len(chat.tokens) < 1000


def test_a_token_guards_all_but_the_health_check(start):
    chats = start(tokens=["a" * 32, "b" * 32])
    assert chats.text("w5") and fetch(f"{chats.url}/health") == (200, {"status": "ok"})
    assert fetch(f"{chats.url}/v1/models", Authorization=f"Bearer {'b' * 32}")[0] == 200
    with pytest.raises(openai.AuthenticationError):
        chats.api.with_options(api_key="c" * 32).models.list()


def test_it_follows_updates_and_says_when_it_cannot_answer(first, tmp_path):
    second, prompt = write_chat_model(tmp_path / "second", seed=1), PROMPTS[3]
    with Service(first[0]) as service, Running(first[0], service.address) as chats, ThreadPoolExecutor() as pool:

        def health():
            return fetch(f"{chats.url}/health")

        engine = chats.server.engine
        on_token = engine._on_token

        def update_in_the_middle(chat, token):
            if (
                engine._on_token != on_token
                and len(engine._running) == 2
                and min(len(one.tokens) for one in engine._running) == 2
            ):
                engine._on_token = on_token
                service.client.update(tmp_path / "second")
                assert health() == (
                    503,
                    {"status": "unhealthy", "reason": "the model is being reloaded after an update"},
                )
            return on_token(chat, token)

        engine._on_token = update_in_the_middle
        shown = chats.chat(prompt, max_tokens=900, stream=True)
        unseen = pool.submit(chats.text, prompt, max_tokens=100)
        with pytest.raises(openai.APIError, match="updated in the middle of this answer"):
            list(shown)
        assert words(unseen.result()) == expected(second, prompt, max_new_tokens=100)
        assert health()[0] == 200

        # Only the engine's half changes, so no step fails. A new chat waits until the one under way has ended.
        third = shutil.copytree(tmp_path / "second", tmp_path / "third")
        edit_tensors(third, lambda name, tensor: {name: -tensor} if "o_proj" in name else None)
        old_model = weakref.ref(engine._model)
        with chats.chat(prompt, max_tokens=900, stream=True) as under_way:
            wait_until(lambda: engine._running, 30)
            service.client.update(third)
            later = pool.submit(chats.text, prompt)
            wait_until(lambda: engine._waiting or later.done(), 30)
            next(iter(under_way))
        assert words(later.result()) == expected(type(second).from_pretrained(third), prompt)
        assert old_model() is None

        # A checkpoint that only the service can read.
        broken = shutil.copytree(first[0], tmp_path / "broken")
        edit_tensors(broken, lambda name, tensor: {name: tensor[:5]} if "o_proj" in name else None)
        service.client.update(broken)
        with pytest.raises(openai.InternalServerError, match="cannot be loaded here"):
            chats.text(prompt)
        assert "cannot be loaded here" in health()[1]["reason"]
        service.client.update(first[0])
        wait_until(lambda: health()[0] == 200, 60)  # No chat comes to make it look.
        assert words(chats.text(prompt)) == expected(first[1], prompt)

        service.stop()
        assert "cannot be reached" in health()[1]["reason"]
