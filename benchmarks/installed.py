"""Whole steps of unedited programs, under fastnoise.install and without it.

Each program is given a device and returns its step. tests/install runs the same parts.
"""

import contextlib
import functools
from importlib.util import find_spec

import torch
from torch import nn
from torch.nn import functional

import fastnoise
from benchmarks import programs
from benchmarks.programs import descend
from benchmarks.row import BASELINE, OURS, TORCH, Row, zeros

SIZE = "installed"


def unet(size, width):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [width], "norm_num_groups": 4, "layers_per_block": 1}
    return diffusers.UNet2DModel(size, dropout=0.1, **blocks, **sizes), diffusers.DDPMScheduler()


def denoise(model, scheduler, optimizer, images):
    noise, times = (
        torch.randn_like(images),
        torch.randint(1000, (len(images),), device=model.device),
    )
    guess = model(scheduler.add_noise(images, noise, times), times).sample
    descend(optimizer, functional.mse_loss(guess, noise))


def augmentations(size):
    from torchvision.transforms import v2

    each = [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), v2.ColorJitter(0.4, 0.4, 0.4)]
    each += [
        v2.RandAugment(),
        v2.ToDtype(torch.float32, scale=True),
        v2.RandomErasing(0.5, value="random"),
    ]
    return v2.Compose(each), v2.RandomChoice([v2.MixUp(num_classes=4), v2.CutMix(num_classes=4)])


def noisy_module(width):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(width, width), nn.Dropout(), nn.Linear(width, width))

        def training_step(self, batch):
            return functional.mse_loss(self.net(batch + torch.randn_like(batch)), batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        # Lightning itself saves no generator.
        def on_save_checkpoint(self, checkpoint):
            gpus = torch.cuda.get_rng_state_all() if self.device.type == "cuda" else []
            checkpoint["generators"] = torch.get_rng_state(), gpus

        def on_load_checkpoint(self, checkpoint):
            torch.set_rng_state(checkpoint["generators"][0])
            torch.cuda.set_rng_state_all(checkpoint["generators"][1])

    return Module()


def quiet_trainer(device, **options):
    import lightning

    off = dict.fromkeys(
        ("enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    return lightning.Trainer(accelerator=device.type, devices=1, logger=False, **off, **options)


def bert(device):
    """Two layers, 128 wide, on 8 sequences of 128 tokens."""
    import transformers

    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=1000, intermediate_size=512, **sizes)
    model = transformers.AutoModelForMaskedLM.from_config(config, attn_implementation="eager")
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-6)
    tokens = torch.randint(1000, (8, 128), device=device)
    return lambda: descend(optimizer, model(tokens, labels=tokens).loss)


def generate(device):
    """Eight tokens for each of 4 prompts, from 32,000 words."""
    import transformers

    ends = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.GPT2Config(vocab_size=32000, n_embd=64, n_layer=2, n_head=2, **ends)
    model = transformers.GPT2LMHeadModel(config).to(device).eval()
    prompts = torch.ones(4, 4, dtype=torch.int64, device=device)
    return lambda: model.generate(prompts, do_sample=True, max_new_tokens=8)


def diffusion_training(device):
    """Four images of 16 x 16 pixels."""
    model, scheduler = unet(16, 32)
    optimizer = torch.optim.SGD(model.to(device).parameters(), 1e-6)
    images = torch.rand(4, 3, 16, 16, device=device)
    return lambda: denoise(model, scheduler, optimizer, images)


def diffusion_sampling(device):
    """One such image in four steps, from a torch.Generator."""
    import diffusers

    pipeline, generator = diffusers.DDPMPipeline(*unet(16, 32)), torch.Generator(device)
    pipeline.to(device).set_progress_bar_config(disable=True)
    pipeline.unet.eval()
    return lambda: pipeline(1, generator, num_inference_steps=4, output_type="np")


def augment(device, size=64):
    """Sixteen images, cropped to two thirds of their width, and then MixUp or CutMix."""
    each, mix = augmentations(size)
    images = torch.randint(
        256, (16, 3, size * 3 // 2, size * 3 // 2), dtype=torch.uint8, device=device
    )
    labels = torch.arange(16, device=device) % 4
    return lambda: mix(torch.stack([each(image) for image in images]), labels)


def fit(device):
    """Sixteen batches of 64 rows, 128 wide."""
    loader = torch.utils.data.DataLoader(torch.randn(1024, 128), 64, shuffle=True)
    module, runner = noisy_module(128), quiet_trainer(torch.device(device), max_epochs=0)

    def epoch():
        runner.fit_loop.max_epochs += 1
        runner.fit(module, loader)

    return epoch


def ppo(device):
    with torch.device(device):
        return programs.ppo(torch.distributions.Normal, lambda function: function)


PROGRAMS = {
    "BERT training": (bert, "transformers"),
    "GPT-2 sampling": (generate, "transformers"),
    "diffusers training": (diffusion_training, "diffusers"),
    "diffusers sampling": (diffusion_sampling, "diffusers"),
    "torchvision, 64 pixels": (augment, "torchvision"),
    "torchvision, 224 pixels": (functools.partial(augment, size=224), "torchvision"),
    "Lightning epoch": (fit, "lightning"),
    "PPO": (ppo, "torch"),
}


def rows(device):
    def contender(program, _):
        step = program(device)
        return lambda _: step()

    for case, (program, library) in PROGRAMS.items():
        if find_spec(library):
            contenders = dict.fromkeys((OURS, TORCH), functools.partial(contender, program))
            yield Row(case, SIZE, torch.float32, zeros(0), contenders)

    def by_sample(_):
        step, ids = bert(device), torch.arange(8, device=device)

        def in_a_block(_):
            with fastnoise.per_sample(ids, seed=0, step=0):
                step()

        return in_a_block

    if find_spec("transformers"):
        contenders = {OURS: by_sample, BASELINE: functools.partial(contender, bert)}
        yield Row("BERT training in per_sample", SIZE, torch.float32, zeros(0), contenders)


@contextlib.contextmanager
def setting(row, name):
    """Put it round a contender's turn. Installing takes too long to be part of a step."""
    if row.size == SIZE and name != TORCH:
        fastnoise.install(strict=True)
    try:
        yield
    finally:
        fastnoise.uninstall()
