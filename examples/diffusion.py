"""A diffusers pipeline on fastnoise, unedited. The model is tiny and untrained."""

import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

import fastnoise

with fastnoise.patch(fastnoise.Generator(0)):  # The same weights on every machine.
    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        norm_num_groups=2,
    )
pipeline = DDPMPipeline(unet.eval(), DDPMScheduler())  # It adds fresh noise at every step.
pipeline.set_progress_bar_config(disable=True)


def pictures(**options):
    return torch.from_numpy(pipeline(num_inference_steps=5, output_type="np", **options).images)


def seeded(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


with fastnoise.patch():
    batch = pictures(batch_size=3, generator=seeded(5, 6, 7))
    alone = pictures(generator=seeded(6))
# The noise is equal to the bit. The model's own arithmetic may vary with the batch size.
torch.testing.assert_close(batch[1], alone[0], rtol=0, atol=1e-3)
print("Seed 6 gives one picture, alone or in a batch.")

# The noise that torch.manual_seed(12345) gave on Colab's T4.
colab = fastnoise.replay.Generator(12345, gpu="T4")
with fastnoise.patch(colab):
    pictures()
assert colab.offset > 0
print(f"A T4's seed drove {colab.offset // 4} draws, with no GPU.")
