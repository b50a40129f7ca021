"""Small training runs in real libraries, with no mention of fastnoise.

Each takes a device, a folder, a number of steps, a memory format, and whether to resume from what
an earlier call saved. It returns its results.
"""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.installed import augmentations, denoise, noisy_module, quiet_trainer, unet
from benchmarks.programs import descend


def trainer(device, folder, steps, memory_format, resume):
    import transformers

    transformers.set_seed(0)
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "vocab_size": 32, "n_positions": 16}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None, pad_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    data = [{"input_ids": row, "labels": row} for row in torch.randint(1, 32, (16, 8))]
    options = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=2,
        per_device_train_batch_size=2,
        lr_scheduler_type="constant",
        gradient_checkpointing=True,
        use_cpu=device.type == "cpu",
        report_to=[],
        disable_tqdm=True,
    )
    options._n_gpu = min(options.n_gpu, 1)  # The CPU has no nn.DataParallel to compare with.
    transformers.Trainer(model, options, train_dataset=data).train(resume or None)
    prompt = torch.ones(2, 1, dtype=torch.int64, device=model.device)
    return model.state_dict(), model.eval().generate(prompt, do_sample=True, max_new_tokens=6)


def resumable(step, parts, device, folder, steps, resume):
    """The usual loop by hand, which saves torch's generators beside the model."""
    first = 0
    if resume:
        first, states, cpu, gpus = torch.load(folder / "state.pt")
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(gpus)
    for _ in range(first, steps):
        step()
    gpus = torch.cuda.get_rng_state_all() if device.type == "cuda" else []
    states = [part.state_dict() for part in parts]
    torch.save((steps, states, torch.get_rng_state(), gpus), folder / "state.pt")


def diffusion(device, folder, steps, memory_format, resume):
    import diffusers

    torch.manual_seed(0)
    model, scheduler = unet(4, 8)
    model.to(device, memory_format=memory_format)
    images = torch.rand(2, 3, 4, 4, device=device).to(memory_format=memory_format)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    step = lambda: denoise(model, scheduler, optimizer, images)  # noqa: E731
    resumable(step, [model], device, folder, steps, resume)
    pipeline = diffusers.DDPMPipeline(model.eval(), scheduler)
    pipeline.set_progress_bar_config(disable=True)
    generators = None, torch.Generator(device).manual_seed(1)
    samples = [pipeline(1, g, num_inference_steps=2, output_type="np").images for g in generators]
    return model.state_dict(), samples


def vision(device, folder, steps, memory_format, resume):
    torch.manual_seed(0)
    augment, mix = augmentations(8)
    images = torch.randint(256, (8, 3, 12, 12), dtype=torch.uint8).to(memory_format=memory_format)

    def collate(rows):
        batch = torch.stack([augment(image) for image, _ in rows]).to(memory_format=memory_format)
        return mix(batch, torch.stack([label for _, label in rows]))

    workers = {"num_workers": 2, "multiprocessing_context": "fork", "collate_fn": collate}
    loader = DataLoader(TensorDataset(images, torch.arange(8) % 4), 4, shuffle=True, **workers)
    model = nn.Sequential(nn.Conv2d(3, 4, 8), nn.Dropout2d(0.2), nn.Flatten()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def epoch():
        for batch, labels in loader:
            descend(optimizer, functional.cross_entropy(model(batch.to(device)), labels.to(device)))

    resumable(epoch, [model], device, folder, steps // 2, resume)
    return model.state_dict()


def fit(device, folder, steps, memory_format, resume):
    torch.manual_seed(0)
    module, loader = noisy_module(4), DataLoader(torch.randn(4, 4), 2, shuffle=True)
    runner = quiet_trainer(device, max_epochs=steps // 2)
    runner.fit(module, loader, ckpt_path=folder / "last.ckpt" if resume else None)
    runner.save_checkpoint(folder / "last.ckpt")
    return module.state_dict()


def ppo(device, folder, steps, memory_format, resume):
    torch.manual_seed(0)
    actor = nn.Linear(5, 6, device=device)
    optimizer = torch.optim.Adam(actor.parameters())

    def policy(states):
        mean, logits = actor(states).chunk(2, -1)
        return torch.distributions.Normal(mean, 0.5), torch.distributions.Categorical(logits=logits)

    def log_prob(states, move, choice):
        moves, choices = policy(states)
        return moves.log_prob(move).sum(-1) + choices.log_prob(choice)

    def step():
        with torch.no_grad():
            states = torch.randn(16, 5, device=device)
            move, choice = (each.sample() for each in policy(states))
            before, gains = log_prob(states, move, choice), move.sum(-1) + choice
        for rows in torch.randperm(16, device=device).chunk(2):
            ratio = (log_prob(states[rows], move[rows], choice[rows]) - before[rows]).exp()
            gain = torch.min(ratio * gains[rows], ratio.clamp(0.8, 1.2) * gains[rows])
            descend(optimizer, -gain.mean())

    resumable(step, [actor, optimizer], device, folder, steps, resume)
    return actor.state_dict()
