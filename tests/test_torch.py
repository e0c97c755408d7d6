"""`lowp.torch.convert`."""

import copy
import io
import os
import pickle
import runpy
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import oracle
import pytest
from child import in_child
from hypothesis import given, settings
from hypothesis import strategies as st

import lowp

torch = pytest.importorskip("torch")
nn, convert = torch.nn, lowp.torch.convert
BENCHMARK = str(Path(__file__).parents[1] / "benchmarks" / "torch_models.py")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(), nn.Linear(32, 8, bias=False))


def on_lowp(model):
    return [name for name, module in model.named_modules() if type(module).__name__ == "LowpLinear"]


def assert_near(found, expected, error=0.03):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert (found - expected).float().norm() <= error * expected.float().norm()


def by_oracle(linear, x):
    rows, w, bias = (t.detach().float().numpy() for t in (x.reshape(-1, x.shape[-1]), linear.weight.T, linear.bias))
    return torch.from_numpy(oracle.dense(rows, w, bias)).reshape(*x.shape[:-1], len(bias)).to(x.dtype)


@settings(max_examples=30)
@given(
    batch=st.lists(st.integers(0, 4), max_size=3),
    k=st.integers(1, 70),
    n=st.integers(1, 70),
    step=st.integers(1, 2),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]),
)
def test_a_lone_linear_gives_the_oracles_bits(batch, k, n, step, dtype):
    linear, x = nn.Linear(k, n, dtype=dtype), torch.randn(*batch, k * step).to(dtype)[..., ::step]
    layer = convert(linear)
    assert torch.equal(layer(x), by_oracle(linear, x))
    assert layer(x).dtype == layer.weight.dtype == dtype


def test_the_copy_is_in_eval_mode_and_the_original_is_untouched():
    model, x = mlp(), torch.randn(5, 16)
    converted = convert(model)
    assert (on_lowp(converted), converted.training, on_lowp(model), model.training) == (["0", "3"], False, [], True)
    with torch.inference_mode():
        assert_near(converted(x.clone()), model.eval()(x))


def test_copies_and_state_dicts_give_the_same_bits():
    model, x, file = mlp(), torch.randn(5, 16), io.BytesIO()
    converted, from_codes, from_floats = convert(model), convert(mlp()), convert(mlp())
    assert list(converted.state_dict()) == [
        "0.weight_int8",
        "0.weight_scale",
        "0.bias",
        "3.weight_int8",
        "3.weight_scale",
    ]
    torch.save(converted.state_dict(), file)
    from_codes.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    from_floats.load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)), from_codes, from_floats):
        assert torch.equal(twin(x), converted(x))


def test_a_state_dict_may_be_partial_but_not_wrong():
    layer = convert(nn.Linear(4, 3))
    twin = copy.deepcopy(layer)
    keys = layer.load_state_dict({"bias": torch.ones(3), "odd": torch.ones(1)}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["weight_int8", "weight_scale"], ["odd"])
    assert layer(torch.zeros(4)).tolist() == [1, 1, 1] != twin(torch.zeros(4)).tolist()
    with pytest.raises(RuntimeError, match=r"weight_int8 must have shape \(3, 4\)"):
        layer.load_state_dict(convert(nn.Linear(5, 3)).state_dict())


def test_shared_layers_stay_shared_and_a_filter_replaces_the_rule_for_tied_ones():
    shared = nn.Linear(4, 4)
    model = nn.ModuleDict({"table": nn.Embedding(9, 4), "a": shared, "b": shared, "head": nn.Linear(4, 9)})
    model.head.weight = model.table.weight
    with pytest.warns(UserWarning, match="69% .* tied to an embedding"):
        converted = convert(model)
    assert on_lowp(converted) == ["a"]
    assert converted.a is converted.b
    assert converted.head.weight is converted.table.weight is not model.table.weight
    assert on_lowp(convert(model, filter=lambda name, module: name != "b")) == ["head"]


def test_only_layers_that_would_lose_nothing_are_converted():
    class Initialised(nn.Linear):
        def reset_parameters(self):
            nn.init.eye_(self.weight)
            nn.init.zeros_(self.bias)
            self.role = "identity"

    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked, normed = nn.Linear(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    hooked.register_forward_hook(lambda module, inputs, output: output + 1)
    model, x = nn.Sequential(Initialised(4, 4), Doubled(4, 4), hooked, normed), torch.randn(3, 4)
    converted = convert(model)
    assert (on_lowp(converted), converted[0].role) == (["0"], "identity")
    assert_near(converted(x), model(x))


def test_a_pruned_layer_stays_in_float():
    from torch.nn.utils import prune

    model, x = mlp().eval(), torch.randn(5, 16)
    prune.l1_unstructured(model[0], "weight", 0.5)
    converted = convert(model)
    assert on_lowp(converted) == ["3"]
    assert torch.equal(converted[0](x), model[0](x))


def test_what_a_layer_shares_with_its_parent_stays_shared():
    model = mlp()
    model[0].owners = model.owners = [model]
    converted = convert(model)
    assert converted[0].owners is converted.owners
    assert converted.owners[0] is converted


def test_torch_compile_does_not_trace_into_lowp():
    converted, x = convert(mlp()), torch.randn(5, 16)
    compiled = torch.compile(converted, backend="eager", fullgraph=True)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", UserWarning)
        assert torch.equal(compiled(x), converted(x))
    assert [warning.message for warning in seen if warning.category is UserWarning] == []


def test_a_model_with_nothing_to_convert_gets_a_warning():
    with pytest.warns(UserWarning, match="nothing in this Sequential runs on lowp"):
        convert(mlp(), filter=lambda name, module: False)


def test_weight_and_bias_can_be_read_but_not_written():
    linear, x = nn.Linear(16, 8), torch.randn(3, 16)
    layer = convert(linear)
    assert_near(nn.functional.linear(x, layer.weight, layer.bias), linear(x), 0.01)
    assert_near(torch.from_numpy(layer.weight.detach().numpy()), linear.weight, 0.01)
    assert layer.bias.tolist() == copy.deepcopy(layer.bias).tolist() == linear.bias.tolist()
    assert np.from_dlpack(layer.bias).tolist() == linear.bias.tolist()
    assert f"{layer.bias}" == f"{linear.bias.detach()}"
    assert layer.half().weight.dtype == torch.float16
    for write in (
        layer.weight.zero_,
        layer.bias.data.zero_,
        lambda: layer.bias.__setitem__(0, 1),
        lambda: setattr(layer.weight, "data", torch.zeros(8, 16)),
        lambda: setattr(layer, "weight", linear.weight),
        lambda: setattr(layer, "bias", None),
        lambda: torch._foreach_zero_([layer.weight]),
    ):
        with pytest.raises(RuntimeError, match="read-only"):
            write()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("first", [0, 1])
def test_a_transformer_encoder_leaves_its_fast_path_for_lowp(first, monkeypatch):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    ran, run = set(), lowp.Dense._run
    monkeypatch.setattr(lowp.Dense, "_run", lambda dense, *args: ran.add(dense) or run(dense, *args))
    converted = convert(model, filter=lambda name, module: int(name.split(".")[1]) >= first)
    assert on_lowp(converted) == [f"layers.{i}.linear{j}" for i in range(first, 2) for j in (1, 2)]
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        assert_near(*(m(x, src_key_padding_mask=padding)[~padding] for m in (converted, model)))
    assert len(ran) == len(on_lowp(converted))


def test_gpt2_and_t5():
    transformers, tokens = pytest.importorskip("transformers"), torch.randint(20, (2, 6))
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2))
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=20, d_model=16, d_kv=4, d_ff=32, num_layers=1))
    for model, layers in [(gpt2, 4), (t5, 6), (copy.deepcopy(t5).bfloat16(), 6)]:
        converted = convert(model)
        assert len(on_lowp(converted)) == layers
        assert_near(converted(tokens)[0], model.eval()(tokens)[0], 0.05)


def test_only_the_backward_pass_fails_outside_no_grad():
    model, x = convert(mlp()), torch.randn(3, 16, requires_grad=True)
    y = model(x)
    with torch.no_grad():
        assert torch.equal(y, model(x))
    with pytest.raises(RuntimeError, match="inference only"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_derivatives_are_refused_and_not_dropped():
    model, x = convert(mlp()), torch.randn(3, 16)
    expected = model(x)
    with torch.autograd.forward_ad.dual_level():
        assert torch.equal(model(x), expected)
        with pytest.raises(RuntimeError, match="inference only"):
            model(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_what_cannot_run_is_named():
    model, broken = convert(mlp()), mlp()
    broken[3].weight.data[0, 0] = torch.nan
    for action, error, message in [
        (lambda: model(torch.empty(2, 16, device="meta")), ValueError, "input is on the meta device"),
        (lambda: model(torch.ones(2, 16, dtype=torch.int64)), TypeError, "torch.int64"),
        (lambda: model(torch.ones(2, 15)), ValueError, r"\(2, 15\)"),
        (lambda: torch.jit.trace(model, torch.ones(2, 16)), RuntimeError, "trace the original"),
        (lambda: convert(mlp().to("meta")), ValueError, "layer '0'.*meta device"),
        (lambda: convert(broken), ValueError, "layer '3'.*NaN"),
        (lambda: convert({}), TypeError, "model must be"),
    ]:
        with pytest.raises(error, match=message):
            action()


def test_a_cuda_tensor_is_refused():
    with torch._subclasses.FakeTensorMode():  # a CUDA tensor in all but its memory
        x = torch.empty(2, 16, device="cuda")
    with pytest.raises(ValueError, match=r"cuda.*\.cpu\(\)"):
        convert(mlp())(x)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@in_child
def test_it_runs_on_torchs_threads_and_in_forked_children():
    linear, x = nn.Linear(512, 512), torch.randn(256, 512)
    torch.set_num_threads(2)
    layer, expected = convert(linear), by_oracle(linear, x).numpy()
    x.exp()  # starts torch's threads
    threads = set(os.listdir("/proc/self/task"))
    assert all((layer(x).numpy() == expected).all() for _ in range(20))
    assert set(os.listdir("/proc/self/task")) == threads
    for count in (2, 1):  # a DataLoader's workers ask for one thread; a bare fork inherits two
        if (child := os.fork()) == 0:
            signal.alarm(60)
            torch.set_num_threads(count)
            os._exit(int((layer(x).numpy() != expected).any()))
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.model
@torch.inference_mode()
def test_published_models_keep_their_accuracy():
    transformers = pytest.importorskip("transformers")
    benchmark, tokenizer = runpy.run_path(BENCHMARK), transformers.AutoTokenizer.from_pretrained
    model = transformers.AutoModel.from_pretrained(benchmark["MINILM"])
    cosines = benchmark["cosines"](convert(model), model, tokenizer(benchmark["MINILM"]))
    assert cosines.mean() >= 0.99
    assert cosines.min() >= 0.98
    model = transformers.AutoModelForCausalLM.from_pretrained(benchmark["DISTILGPT2"])
    before, after = (benchmark["perplexity"](m, tokenizer(benchmark["DISTILGPT2"])) for m in (model, convert(model)))
    assert after == pytest.approx(before, rel=0.02)
