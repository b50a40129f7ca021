"""patch against the real libraries, with tiny models that are initialised at random."""

import copy

import pytest
import torch
from torch import nn

import fastnoise
from fastnoise import Generator, patch, replay

STEPS = 3


@pytest.fixture
def noises(monkeypatch, device):
    """Runs a pipeline, and returns its first latents and then each step's noise."""
    diffusers = pytest.importorskip("diffusers")
    from diffusers.pipelines.stable_diffusion import pipeline_stable_diffusion
    from diffusers.schedulers import scheduling_euler_ancestral_discrete
    from diffusers.utils.torch_utils import randn_tensor

    seen = []

    def spy(*args, **kwargs):
        seen.append(randn_tensor(*args, **kwargs))
        return seen[-1]

    for module in (pipeline_stable_diffusion, scheduling_euler_ancestral_discrete):
        monkeypatch.setattr(module, "randn_tensor", spy)

    def run(block, generator=None, batch=1, dtype=torch.float32):
        unet = diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=(8,),
            layers_per_block=1,
            down_block_types=("CrossAttnDownBlock2D",),
            up_block_types=("CrossAttnUpBlock2D",),
            cross_attention_dim=8,
            attention_head_dim=2,
            norm_num_groups=2,
        )
        pipeline = diffusers.StableDiffusionPipeline(
            unet=unet.to(device, dtype).eval(),
            scheduler=diffusers.EulerAncestralDiscreteScheduler(steps_offset=1),
            requires_safety_checker=False,
            **dict.fromkeys(
                ["vae", "text_encoder", "tokenizer", "safety_checker", "feature_extractor"]
            ),
        )
        pipeline.set_progress_bar_config(disable=True)
        seen.clear()
        with block:
            pipeline(
                prompt_embeds=torch.ones(batch, 2, 8, device=device, dtype=dtype),
                guidance_scale=1,
                num_inference_steps=STEPS,
                generator=generator,
                output_type="latent",
            )
        assert len(seen) == 1 + STEPS
        return torch.stack(seen).cpu()

    return run


def seeded(*seeds, device="cpu"):
    return [torch.Generator(device).manual_seed(seed) for seed in seeds]


def test_a_row_gets_the_noise_of_its_seed_alone(noises, device):
    batch = noises(patch(strict=True), seeded(5, 6, 7, device=device), batch=3)
    alone = noises(patch(), *seeded(6))
    assert torch.equal(batch[:, 1:2], alone)
    assert len(batch.flatten(0, 1).unique(dim=0)) == 3 * (1 + STEPS)
    assert not torch.equal(alone, noises(torch.no_grad(), *seeded(6)))


def test_bfloat16_gets_the_float32_noise_rounded(noises):
    narrow = noises(patch(), seeded(5, 6, 7), batch=3, dtype=torch.bfloat16)
    assert narrow.dtype == torch.bfloat16
    assert torch.equal(narrow, noises(patch(), seeded(5, 6, 7), batch=3).bfloat16())


def test_an_old_gpu_seed_drives_a_pipeline(noises):
    got, card = noises(patch(replay.Generator(12345, gpu="T4"))), replay.Generator(12345, gpu="T4")
    assert got.flatten()[:3].tolist() == pytest.approx([0.5786, -0.5248, -0.2919], abs=6e-5)
    assert torch.equal(got, torch.stack([card.randn(step.shape) for step in got]))


def module():
    return nn.ModuleList(
        [nn.Embedding(5, 8), nn.Conv2d(2, 3, 3), nn.LSTM(4, 4), nn.TransformerEncoderLayer(8, 2, 8)]
    )


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config, model = transformers.BertConfig, transformers.BertModel
    return model(config(vocab_size=20, num_hidden_layers=1, **sizes))


def vit():  # Initialised with truncated normals.
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config, model = transformers.ViTConfig, transformers.ViTModel
    return model(config(image_size=8, patch_size=4, num_hidden_layers=1, **sizes))


@pytest.mark.parametrize("build", [module, bert, vit])
def test_weights_do_not_depend_on_earlier_draws(build, device):
    def weights(seed, earlier, on):
        torch.manual_seed(earlier)
        torch.randn(earlier), fastnoise.randn(earlier)
        with patch(Generator(seed), strict=True), torch.device(on):
            return nn.utils.parameters_to_vector(build().parameters()).detach().cpu()

    first = weights(0, 1, "cpu")
    assert torch.equal(weights(0, 1000, "cpu"), first)
    assert not torch.equal(weights(1, 1, "cpu"), first)
    torch.testing.assert_close(weights(0, 10, device), first)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_drop_path_under_a_librarys_own_checkpointing(reentrant, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Dinov2Config(num_hidden_layers=3, drop_path_rate=0.5, **sizes)
    plain = transformers.Dinov2Model(config).to(device).train()
    checkpointed, images = copy.deepcopy(plain), torch.randn(8, 3, 8, 8, device=device)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, checkpointed):
        torch.manual_seed(0)
        patch()(lambda model=model: model(images).last_hidden_state)()[..., 0].sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (plain, checkpointed)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("passed", [False, True], ids=["default", "torch.Generator"])
def test_an_opacus_step_adds_noise_of_the_right_deviation(passed):
    opacus = pytest.importorskip("opacus")
    model = nn.Linear(400, 250, bias=False)
    nn.init.zeros_(model.weight)
    model, optimizer, loader = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1),
        data_loader=torch.utils.data.DataLoader(torch.zeros(8, 400), batch_size=4),
        noise_multiplier=1.5,
        max_grad_norm=2,
        poisson_sampling=False,
        noise_generator=seeded(3)[0] if passed else None,
    )
    with patch(Generator(0), strict=True):
        model(next(iter(loader))).sum().backward()  # The gradient is zero.
        optimizer.step()
    noise = -4 * next(model.parameters()).detach()
    assert noise.std().item() == pytest.approx(1.5 * 2, rel=0.01)
    torch.manual_seed(3)
    want = fastnoise.normal_(torch.empty(250, 400), 3, generator=None if passed else Generator(0))
    assert torch.equal(noise, want)
