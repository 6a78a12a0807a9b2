from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

import dirl
import toy
from dirl.data.image_store import ImageStore
from dirl.inference import mixed_precision
from dirl.inference.kernels import FastKernels
from dirl.inference.mixed_precision import find_low_margin_rows, predict_store
from dirl.inference.novelty import is_unknown
from dirl.inference.outputs import infer_pixels, infer_store


def test_low_margin_rows_have_close_logits_or_novelty_near_the_threshold():
    logits = torch.tensor([[5, 4.9, 0], [5, 1, 0.99], [5, 1, 0], [5, 1, 0], [torch.nan, 0, 0]])
    novelty = torch.tensor([0.2, 3, 1.01, torch.nan, 0.2])
    assert find_low_margin_rows(logits, novelty).tolist() == [True, False, True, False, True]


def test_bf16_matches_fp32_decisions_on_interpolated_images(run):
    loaded, images = dirl.load_run(run), toy.make_shapes(11, real=True)[0]
    blends = [
        (weight * images[row] + (1 - weight) * images[row + 1]).astype("uint8")
        for row in range(10)
        for weight in torch.linspace(0, 1, 200).tolist()
    ]
    store, novelty = ImageStore.from_arrays(blends), loaded.reference.novelty
    exact, fast = infer_store(loaded.model, store), predict_store(loaded.model, store, novelty, bf16=True)
    assert fast.logits.argmax(dim=1).equal(exact.logits.argmax(dim=1))
    assert is_unknown(novelty(fast)).equal(is_unknown(novelty(exact)))
    recomputed = (fast.logits - exact.logits).abs().amax(dim=1) < 1e-4
    assert recomputed[(exact.logits.topk(2).values.diff().abs() < 0.1)[:, 0]].all()
    assert 0 < recomputed.float().mean() < 0.5


def test_bf16_requires_a_large_backbone_trained_in_bf16(run, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    recipe, metadata = run / "recipe.yaml", run / "run.json"
    trained_in_fp32 = recipe.read_text()
    recipe.write_text(trained_in_fp32.replace("precision: fp32", "precision: auto"))
    assert not dirl.load_run(run).bf16
    monkeypatch.setattr(mixed_precision, "MIN_BF16_PARAMETERS", 1)
    assert dirl.load_run(run).bf16
    assert not dirl.load_run(run, precision="fp32").bf16
    recipe.write_text(trained_in_fp32)
    assert not dirl.load_run(run).bf16
    recipe.write_text(trained_in_fp32.replace("precision: fp32", "precision: auto"))
    metadata.write_text(metadata.read_text().replace('"format": 2', '"format": 1'))
    assert not dirl.load_run(run).bf16


@pytest.mark.parametrize("options", [{}, {"scale": 0.3}, {"is_causal": True}, {"attn_mask": torch.eye(20) > 0}])
@torch.no_grad()
def test_fast_attention_matches_torch(options):
    query, key, value = torch.randn(3, 2, 4, 20, 16).bfloat16()
    key = key + 8
    expected = scaled_dot_product_attention(query.float(), key.float(), value.float(), **options)
    with FastKernels():
        actual = scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(actual.float(), expected, atol=0.03, rtol=0)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
@torch.no_grad()
def test_fast_linear_matches_matrix_multiplication():
    inputs, weight, bias = torch.randn(100, 2, 300).transpose(0, 1), torch.randn(200, 300), torch.randn(200)
    with FastKernels():
        actual = linear(inputs, weight, bias)
    torch.testing.assert_close(actual, inputs @ weight.T + bias, atol=1e-3, rtol=0)


def test_inference_on_a_shared_model_is_thread_safe(run):
    model, images = dirl.load_run(run).model, toy.make_shapes(120)[0][:, None]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda image: infer_pixels(model, image).novelty_features, images))
    torch.testing.assert_close(torch.cat(actual), infer_pixels(model, images[:, 0]).novelty_features)
