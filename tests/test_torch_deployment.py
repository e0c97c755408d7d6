"""Converted models in blocks, with convolutions, compiled, exported and saved."""

import copy
import functools
import io
import pickle
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import lowp

torch = pytest.importorskip("torch")
nn, convert = torch.nn, lowp.torch.convert
SCHEMES = [{}, {"block_size": 64}, {"bits": 4}]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def mixed():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 1), nn.Flatten(), nn.Linear(100, 7))


def llama(transformers):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes))


@pytest.mark.parametrize("options", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_is_a_dense(options, dtype):
    linear, x = nn.Linear(200, 400, dtype=dtype), torch.randn(3, 200)
    dense = lowp.Dense(linear.weight.detach().float().numpy().T, linear.bias.detach().float().numpy(), **options)
    layer = convert(linear, **options)
    np.testing.assert_array_equal(layer(input=x), dense(x.numpy()))
    assert (layer.weight - linear.weight).norm() < 0.1 * linear.weight.norm()


@pytest.mark.parametrize("options", SCHEMES)
def test_copies_give_the_same_bits(options):
    model, x = mixed(), torch.randn(2, 3, 5, 5)
    converted, from_codes, from_floats = (convert(m, convolutions=True, **options) for m in (model, mixed(), mixed()))
    from_codes.load_state_dict(converted.state_dict())
    from_floats.load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)), from_codes, from_floats):
        assert torch.equal(twin(x), converted(x))


def test_codes_of_another_scheme_are_refused():
    state = convert(nn.Linear(32, 4), bits=7).state_dict()
    with pytest.raises(RuntimeError, match="same bits and block_size"):
        convert(nn.Linear(32, 4), block_size=32).load_state_dict(state, strict=False)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(32, 32, 3, padding=1), (2, 32, 14, 14)),
        (lambda: nn.Conv2d(6, 4, (2, 3), (2, 1), (1, 2), (1, 2), groups=2, bias=False), (2, 6, 9, 8)),
        (lambda: nn.Conv2d(6, 6, 4, padding="same", groups=6), (6, 7, 8)),
        (lambda: nn.Conv2d(6, 5, 1, stride=2), (2, 6, 7, 8)),
        (lambda: nn.Conv1d(6, 5, 3, stride=2, padding=2, padding_mode="reflect"), (2, 6, 11)),
        (lambda: nn.Conv1d(6, 5, 1, padding=1), (2, 6, 11)),
    ],
)
def test_a_convolution_is_exact_on_values_that_are_codes(make, shape):
    conv, x = make(), torch.randint(-55, 201, shape).float()
    conv.weight.data = torch.randint(-127, 128, conv.weight.shape).float()
    conv.weight.data.flatten(1)[:, 0] = 127
    channels = x.movedim(1 - conv.weight.ndim, 0)
    channels[0], channels[1] = -55, 200  # so each scale is 1, to within its rounding
    layer = convert(conv, convolutions=True)
    for images in (x, x[..., 1:]):
        torch.testing.assert_close(layer(images), conv(images), rtol=1e-6, atol=1e-2)
    assert torch.equal(layer.weight, conv.weight)


def test_an_image_does_not_depend_on_its_batch():
    layer, x = convert(nn.Conv2d(3, 4, 3, padding=1), convolutions=True), torch.randn(4, 3, 5, 5)
    x[1, 0, 0, 0], x[2, 1, 1, 1], x[3] = torch.nan, -torch.inf, 0
    y = layer(x)
    assert torch.equal(y[0], layer(x[0]))
    assert y[1:3].isnan().all()
    assert torch.equal(y[3, :, 0, 0], layer.bias)
    assert layer(x[:0]).shape == (0, 4, 5, 5)
    with pytest.raises(ValueError, match=r"3, height, width\), not \(4, 2, 5, 5\)"):
        layer(x[:, :2])


def test_weights_left_in_float_get_a_warning():
    with pytest.warns(UserWarning, match="left in float: convolutions=True"):
        convert(nn.Sequential(nn.Conv2d(8, 8, 3), nn.Linear(4, 4)))


def test_even_a_few_experts_left_in_float_get_a_warning(transformers):
    with pytest.warns(UserWarning, match=r"left in float: no option converts '.*experts"):
        convert(tiny(transformers, "mixtral", num_local_experts=2, head_dim=64))


@pytest.mark.parametrize(
    "make", [lambda: nn.LSTM(8, 8), lambda: nn.Conv3d(4, 4, 3), lambda: nn.MultiheadAttention(8, 2)]
)
def test_large_weights_that_no_option_converts_get_a_warning(make):
    with pytest.warns(UserWarning, match="left in float: no option converts '0"):
        convert(nn.Sequential(make(), nn.Linear(4, 4)))


@pytest.mark.filterwarnings("error")
def test_embeddings_and_filtered_layers_get_no_warning():
    convert(nn.Sequential(nn.Embedding(99, 8), nn.Linear(8, 99), nn.Linear(4, 4)), filter=lambda name, _: name == "2")


def exported(model, x):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("options", SCHEMES[::2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_type_casts_no_packed_bits(options, dtype):
    converted, x = convert(mixed(), convolutions=True, **options), torch.randn(2, 3, 5, 5, dtype=dtype)
    expected, bias = converted(x), converted[4].bias.to(dtype)
    converted.type(dtype)
    assert torch.equal(converted[4].bias, bias)
    program = torch.export.export(converted, (x,)).module()
    assert torch.equal(program(x), expected)
    with pytest.raises(TypeError, match="packed bits"):
        program.type(dtype)(x)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("changed", ["weight", "bias"])
@pytest.mark.parametrize("options", SCHEMES[::2])
def test_a_layer_follows_its_buffers(mode, changed, options):
    model, x = nn.Sequential(nn.Linear(64, 8)), torch.randn(2, 64)
    old = convert(model, **options)
    getattr(model[0], changed).data.neg_()
    new, file = convert(model, **options), exported(old, x)
    with mode():
        assert torch.equal(torch.func.functional_call(old, dict(new.named_buffers()), x), new(x))
        for target in torch.export.load(file).module(), old:
            assert not torch.equal(target(x), new(x))
            for mine, theirs in zip(target.buffers(), new.buffers(), strict=True):
                if not torch.equal(mine, theirs):
                    mine.copy_(theirs)
            assert torch.equal(target(x), new(x))
    assert torch.equal(copy.deepcopy(old)(x), new(x))


@pytest.mark.parametrize("options", SCHEMES[::2])
def test_an_exported_program_holds_its_weights(options):
    converted, x, file = convert(mixed(), convolutions=True, **options), torch.randn(3, 3, 5, 5), io.BytesIO()
    program = torch.export.export(converted, (x[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, file)
    for module in (program.module(), torch.export.load(io.BytesIO(file.getvalue())).module()):
        assert torch.equal(module(x), converted(x))


def test_a_compiled_model_fails_only_when_differentiated():
    converted, x = convert(mixed(), convolutions=True), torch.randn(2, 3, 5, 5, requires_grad=True)
    y = torch.compile(converted, backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(y, converted(x.detach()))
    with pytest.raises(RuntimeError, match="inference only"):
        y.sum().backward()


@torch.no_grad()
def test_compiled_code_can_read_weights_and_follows_new_ones():
    layer, x = convert(nn.Linear(16, 8)), torch.randn(3, 16)

    def run(x):
        return layer(x.to(layer.weight.dtype)), layer.weight + layer.bias[:, None]

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert all(map(torch.equal, compiled(x), run(x)))
        layer.load_state_dict(nn.Linear(16, 8).state_dict())


@pytest.mark.parametrize("options", [{}, {"bits": 4, "filter": lambda *_: True}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_from_pretrained_restores_the_bits(transformers, tmp_path, options, dtype):
    ids = torch.arange(6)[None]
    llama(transformers).save_pretrained(tmp_path / "floats")
    converted = convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats", dtype=dtype), **options)
    converted.tie_weights()
    converted.save_pretrained(tmp_path / "first")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    restored = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "second")
    assert torch.equal(restored(ids).logits, converted(ids).logits)
    assert restored.get_memory_footprint() == converted.get_memory_footprint()
    assert torch.equal(transformers.AutoModel.from_pretrained(tmp_path / "first")(ids)[0], converted.model(ids)[0])


def test_other_architectures_are_restored(transformers, tmp_path):
    ids, images = torch.arange(6)[None], torch.randn(1, 3, 16, 16)
    gpt2 = transformers.GPT2Model(transformers.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2))
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=20, d_model=16, d_kv=4, d_ff=32, num_layers=1))
    resnet = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1]))
    for model, x in (gpt2, ids), (t5, ids), (resnet, images):
        converted = convert(model, convolutions=True)
        converted.save_pretrained(tmp_path)
        assert torch.equal(type(model).from_pretrained(tmp_path)(x)[0], converted(x)[0])


def tiny(transformers, kind, **sizes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    sizes |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=16, pad_token_id=0, num_key_value_heads=2, **sizes)
    return transformers.AutoModel.from_config(config).eval()


@pytest.mark.filterwarnings("ignore:.*left in float")
@pytest.mark.parametrize("options", [{}, {"bits": 4}, {"filter": lambda name, _: "q_proj" in name}])
@pytest.mark.parametrize("kind", ["molmo2_text", "nomic_bert", "mixtral"])
def test_a_model_published_with_fused_or_split_tensors_is_restored(transformers, tmp_path, kind, options):
    converted, ids = convert(tiny(transformers, kind, head_dim=16), **options), torch.arange(1, 6)[None]
    converted.save_pretrained(tmp_path)
    restored, report = transformers.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert torch.equal(restored(ids)[0], converted(ids)[0])
    assert not any(report.values())


def test_a_checkpoint_in_its_publishers_layout_is_restored(transformers, tmp_path):
    """As earlier releases saved it."""
    converted, ids = convert(tiny(transformers, "molmo2_text", head_dim=16), filter=is_attention), torch.arange(6)[None]
    del converted._weight_conversions, converted.config.quantization_config["as_in_memory"]
    for module in converted.modules():
        vars(module).pop("saves_placeholder", None)
    converted.save_pretrained(tmp_path)
    assert torch.equal(transformers.AutoModel.from_pretrained(tmp_path)(ids)[0], converted(ids)[0])


def is_attention(name, _):
    return "attn" in name


def test_a_part_with_its_own_config_is_restored(transformers, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama(transformers).config)
    model, ids = transformers.LlavaModel(config), torch.arange(6)[None]
    part = convert(model).language_model
    part.save_pretrained(tmp_path)
    assert torch.equal(transformers.AutoModel.from_pretrained(tmp_path)(ids)[0], part(ids)[0])
    assert not hasattr(model.language_model.config, "quantization_config")


def test_a_checkpoint_is_refused_without_lowp(transformers, tmp_path):
    convert(llama(transformers)).save_pretrained(tmp_path)
    code = "import sys, transformers; transformers.AutoModel.from_pretrained(sys.argv[1])"
    run = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, timeout=120)
    assert (run.returncode, "got lowp" in run.stderr, "mismatch" in run.stderr) == (1, True, True)


def test_a_model_with_a_part_converted_alone_is_refused_until_it_is_converted_whole(transformers, tmp_path):
    model, ids = llama(transformers), torch.arange(6)[None]
    convert(model.model.layers[0].mlp, inplace=True)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)
    convert(model, filter=lambda *_: False, inplace=True).save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(ids).logits, model(ids).logits)


def test_a_state_dict_with_placeholders_loads_whole_or_in_part(transformers):
    source, target, ids = convert(llama(transformers)), convert(llama(transformers)), torch.arange(6)[None]
    target.load_state_dict(source.state_dict())
    target.load_state_dict({k: v for k, v in source.state_dict().items() if "scale" in k}, strict=False)
    assert torch.equal(target(ids).logits, source(ids).logits)


def test_a_checkpoint_with_a_value_missing_is_refused(transformers, tmp_path):
    converted = convert(llama(transformers))
    state = {key: value for key, value in converted.state_dict().items() if "up_proj.weight_scale" not in key}
    converted.save_pretrained(tmp_path, state_dict=state)
    with pytest.raises(ValueError, match=r"no model.*up_proj.weight_scale"):
        type(converted).from_pretrained(tmp_path)


def test_the_quantizer_is_registered_if_transformers_is_imported_first(transformers):
    code = "import transformers.quantizers.auto as auto, lowp.torch; auto.AUTO_QUANTIZER_MAPPING['lowp']"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_converting_in_place_frees_the_floats_and_spares_a_shared_config(transformers):
    model, ids = llama(transformers), torch.arange(6)[None]
    expected, config, weight = (
        convert(model)(ids).logits,
        model.config,
        weakref.ref(model.model.layers[0].mlp.up_proj.weight),
    )
    assert convert(model, inplace=True) is model
    assert weight() is None
    assert torch.equal(model(ids).logits, expected)
    assert not hasattr(config, "quantization_config")


@pytest.mark.parametrize(("options", "codes"), [({}, 2**22), ({"bits": 4}, 2**21)])
def test_the_buffers_are_the_only_copy_of_the_weights(options, codes):
    linear = nn.Linear(2048, 2048, dtype=torch.bfloat16)
    convert(nn.Linear(8, 8), **options)
    tracemalloc.start()
    layer = convert(linear, **options)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert codes <= sum(buffer.nbytes for buffer in layer.buffers()) <= held < 1.3 * codes
    assert peak < 3 * codes


def test_a_wrapped_forward_never_runs_the_float_model():
    model, x = nn.Sequential(nn.Linear(16, 8)), torch.randn(3, 16)
    expected, inner = convert(model)(x), model.forward
    model.forward = torch.compile(inner, backend="eager")
    assert torch.equal(convert(model)(x), expected)
    model.forward = functools.partial(lambda call, x: call(x), inner)
    assert torch.equal(convert(model)(x), expected)
    model.forward = functools.wraps(torch.compile(inner, backend="eager"))(lambda x: 2 * inner(x))
    with pytest.raises(ValueError, match=r"Sequential.forward .* inplace=True"):
        convert(model)
    assert torch.equal(convert(model, inplace=True)(x), 2 * expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_layer_stands_in_for_a_linear():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(5, 8)
    model.kept = {"activations": [model(x)]}
    converted = convert(model)
    expected = converted(x)
    assert next(converted.parameters()).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(converted(x), expected.bfloat16())
    jagged = torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged)
    assert torch.equal((jagged + converted(jagged)).values(), x + expected)
    assert torch.equal(torch.vmap(converted)(x), expected)
    assert x.resize_(50, 8).shape == (50, 8)
    with pytest.raises(TypeError, match="to_dense"):
        converted(expected.to_sparse())
    with pytest.raises(RuntimeError, match=r"torch\.export"):
        torch.jit.script(converted)
