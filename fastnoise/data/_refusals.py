"""The errors of a sampler whose loader would lose items, repeat them or take another order."""


def refusal(message: str, **values: object) -> RuntimeError:
    return RuntimeError(f"fastnoise.data.RandomSampler: {message.format(**values)}")


DIVIDED_TWICE = (
    "num_replicas={num_replicas} gives this process a share of the data, and the loader divides"
    " that share again, so most items would never be seen. With this loader, leave out num_replicas"
    " and rank. To split the data among separate jobs, give each job a Subset of it"
)
UNEVEN_RANKS = (
    "with num_replicas={num_replicas}, Lightning's processes have rank={ranks}, so some items would"
    " be seen twice and others never. Make the sampler in train_dataloader, from the trainer's"
    " world_size and global_rank. If these ranks are meant, pass use_distributed_sampler=False"
)
UNKNOWN_EPOCH = (
    "the loader resumes, but nothing has told the sampler in which epoch, so it could repeat an"
    " earlier order. Call set_epoch(epoch) before each pass and before skip_first_batches, even for"
    " epoch 0"
)
READ_AHEAD = (
    "the loaded state was saved while the loader had fetched ahead of the loop, so the batches in"
    " between would be lost. In the middle of an epoch, save a StatefulDataLoader's state and not"
    " the sampler's; with accelerate, call set_epoch and then skip_first_batches. To go on without"
    ' those batches, delete the key "read_ahead" from the state'
)
EARLIER_EPOCH = (
    "set_epoch({requested}) was called, but the loader resumes inside epoch {saved}, so earlier"
    " orders would be repeated. Call set_epoch({saved}), or do not call it before the first pass"
)
SKIPPED_EPOCH = (
    "epoch {requested} would be skipped: the pass after set_epoch({requested}) only finished epoch"
    " {saved} of the loaded state. To resume from a state saved inside the loop over batches, begin"
    " with set_epoch({saved})"
)
ACCELERATE_STARTED = (
    "accelerate's stateful loader started its workers on epoch {started} when it was prepared, so"
    " epoch {requested} was chosen too late. Call the sampler's set_epoch or load_state_dict before"
    " accelerator.prepare"
)
LIGHTNING_STARTED = (
    "Lightning started the loader on epoch {started} before it had read the checkpoint, so it"
    " cannot resume in epoch {requested}. Reading trainer.estimated_stepping_batches in"
    " configure_optimizers does that: work the number of steps out from the dataset's length"
)
WRAPPED = (
    "Lightning has wrapped the sampler in one of its own, which can only begin a whole epoch, so"
    " some items would be seen twice. For a run that resumes, pass num_replicas=world_size and"
    " rank=global_rank from its start, so that Lightning leaves the sampler as it is. This run can"
    " change to that at a checkpoint from the end of an epoch"
)
UNKNOWN_POSITION = (
    "Lightning resumes in the middle of an epoch, but has not restored the loader's place, so some"
    " items would be seen twice and others never. Train with torchdata's StatefulDataLoader. If you"
    " do, set max_steps, and do not read trainer.estimated_stepping_batches in"
    " configure_optimizers. To go on from a plain DataLoader's checkpoint, load a state into the"
    ' sampler whose "epoch" is the unfinished one, and whose "position" is the number of items that'
    " each process has had of it"
)
LOST_EPOCH = (
    "Lightning resumes from this checkpoint by counting an empty or unfinished epoch as a whole"
    " one, so max_epochs would end the run early. Limit the run by max_steps alone"
)
LOST_BATCH = (
    "Lightning saved this checkpoint in the middle of a step, whose batch cannot be given out again"
    " and would be lost. Resume from one that ModelCheckpoint saved"
)
SKIPS_OTHER_ITEMS = (
    "the state is from another num_replicas, and from between two of the loader's snapshots. The"
    " batches that the loader skips may not be those that were seen. Keep num_replicas * batch_size"
    " as it was, and if that does not help, resume from a state saved at a snapshot"
)
OTHER_GLOBAL_BATCH = (
    "num_replicas * batch_size is not what it was, and Lightning goes on with its old count of"
    " batches, so items would be lost. Keep that product, or resume from the end of an epoch"
)
UNKNOWN_GLOBAL_BATCH = (
    "the checkpoint is from another num_replicas, and does not show how many items Lightning's"
    " count of batches stands for. Resume from one that ModelCheckpoint saved, with a loader that"
    " has the sampler as sampler= and a snapshot_every_n_steps of 1"
)
LONGER_EPOCH = (
    "the checkpoint is from an epoch's last batch, and an epoch now has more batches, so Lightning"
    " would end the next one at once. Keep the number of batches, or resume from a checkpoint that"
    " on_train_epoch_end saved"
)
