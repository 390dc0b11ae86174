import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

from speech_oomptimizer import BucketBatchSampler, OomptimizerError, Profile, estimate_bins

from probed import Small, profile

PROFILE = Profile(bucket_duration_bins=[2, 5], bucket_batch_size=[6, 3])
LENGTHS = [1 + number % 5 for number in range(40)]
EXAMPLES = st.lists(st.tuples(st.floats(0.01, 40), st.integers(0, 400)), min_size=1, max_size=120)


@given(EXAMPLES, st.integers(1, 6), st.integers(1, 4), st.integers(2, 9), st.booleans())
def test_bins_and_sampler_keep_every_promise(examples, buckets, world_size, size, is_2d):
    lengths, outputs = zip(*examples, strict=True)
    bins = estimate_bins(lengths, outputs if is_2d else None, buckets=buckets, outlier_threshold=2)
    sizes = [1 + (size - place) % 7 for place in range(len(bins))]
    made = Profile(bucket_duration_bins=bins, bucket_batch_size=sizes)
    samplers = [
        BucketBatchSampler(made, lengths, outputs, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    epochs = [list(sampler) for sampler in samplers]
    assert {len(epoch) for epoch in epochs} == {len(samplers[0])}
    batches = list(itertools.chain(*epochs))
    seen = list(itertools.chain(*batches))
    assert set(seen) == set(range(len(examples)))
    # Only where single examples cannot be shared out evenly may one come twice.
    assert len(seen) == max(len(examples), len(batches))
    limits = [(*one, n) if is_2d else (one, 400, n) for one, n in zip(bins, sizes, strict=True)]
    for batch in batches:
        shape = max(lengths[i] for i in batch), max(outputs[i] for i in batch), len(batch)
        assert any(all(a <= b for a, b in zip(shape, limit, strict=True)) for limit in limits)


def test_the_order_follows_from_the_seed_and_the_epoch():
    sampler = BucketBatchSampler(PROFILE, LENGTHS)
    first, second = list(sampler), list(sampler)
    assert first != second
    assert first != list(BucketBatchSampler(PROFILE, LENGTHS, seed=1))
    sampler.set_epoch(0)
    next(iter(sampler))
    assert list(sampler) == first
    sampler.set_epoch(1, step=4)
    assert list(sampler) == second[4:]


@pytest.mark.parametrize("taken", [0, 4, 11, 15])
def test_any_ranks_state_resumes_every_rank(taken):
    def stream(sampler):
        return itertools.chain.from_iterable(itertools.repeat(sampler))

    def on_rank(rank):
        return BucketBatchSampler(PROFILE, LENGTHS * 2, rank=rank, world_size=2)

    first, resumed = on_rank(0), on_rank(1)
    list(itertools.islice(stream(first), taken))
    resumed.load_state_dict(first.state_dict())
    unbroken = list(itertools.islice(stream(on_rank(1)), taken, 30))
    assert list(itertools.islice(stream(resumed), 30 - taken)) == unbroken


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("workers", "step"), [(0, 4), (0, 15), (1, 4), (1, 20)])
def test_lightning_resumes_inside_an_epoch(workers, step, tmp_path):
    stateful = pytest.importorskip("torchdata.stateful_dataloader", reason="needs torchdata")
    clips = [(torch.randn(200), number) for number in range(40)]

    def fit(**options):
        seen = []
        note = LambdaCallback(on_train_batch_start=lambda t, m, b, i: seen.append(b[1].tolist()))
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=step, save_top_k=-1)
        sampler = BucketBatchSampler(PROFILE, LENGTHS)
        loader = stateful.StatefulDataLoader(clips, batch_sampler=sampler, num_workers=workers)
        settings = {"logger": False, "enable_progress_bar": False, "use_distributed_sampler": False}
        trainer = Trainer(accelerator="cpu", max_epochs=3, callbacks=[note, saver], **settings)
        trainer.fit(Small(), loader, **options)
        return seen

    unbroken, plain = fit(), BucketBatchSampler(PROFILE, LENGTHS)
    assert unbroken == [*plain, *plain, *plain]
    assert fit(ckpt_path=tmp_path / f"step={step}.ckpt") == unbroken[step:]


def test_a_1d_profile_knows_the_outputs_that_it_was_probed_with():
    result = profile(Small, [1, 2], memory_limit="1MiB", ratio=10)
    assert [result.bucket_of(*shape) for shape in ((1, 10), (1, 11), (1, 21))] == [0, 1, None]
    loader = DataLoader(range(3), batch_sampler=BucketBatchSampler(result, [1, 1, 2], [5, 15, 5]))
    assert sorted(sorted(batch.tolist()) for batch in loader) == [[0], [1, 2]]


def test_what_was_not_probed_is_refused():
    with pytest.raises(
        OomptimizerError, match=r"2 examples are longer.*number 1, with a length of 6"
    ):
        BucketBatchSampler(PROFILE, [5, 6, 7])
    with pytest.raises(OomptimizerError, match=r"lengths\[1\] is nan"):
        BucketBatchSampler(PROFILE, [1, float("nan")])
    with pytest.raises(OomptimizerError, match="Give output_lengths"):
        BucketBatchSampler(Profile(bucket_duration_bins=[[1, 2]], bucket_batch_size=[1]), [1])
    sampler = BucketBatchSampler(PROFILE, LENGTHS)
    with pytest.raises(OomptimizerError, match="another profile, seed"):
        BucketBatchSampler(PROFILE, LENGTHS, seed=1).load_state_dict(sampler.state_dict())
    with pytest.raises(OomptimizerError, match="Upgrade"):
        sampler.load_state_dict(sampler.state_dict() | {"format_version": 2})


@pytest.mark.filterwarnings("ignore")
def test_lhotse_takes_the_1d_output():
    lhotse = pytest.importorskip("lhotse", reason="needs lhotse")
    from lhotse.dataset.sampling import dynamic_bucketing
    from lhotse.testing.dummies import dummy_cut

    durations = [0.5 * (1 + number % 32) for number in range(400)]
    result = profile(Small, estimate_bins(durations, buckets=4), memory_limit="1MiB")
    bins, sizes = result.bucket_duration_bins, result.bucket_batch_size
    cuts = lhotse.CutSet([dummy_cut(n, duration=seconds) for n, seconds in enumerate(durations)])
    constraint = dynamic_bucketing.FixedBucketBatchSizeConstraint(bins, sizes)
    sampler = dynamic_bucketing.DynamicBucketingSampler(
        cuts, duration_bins=bins, constraint=constraint
    )
    batches = [[cut.duration for cut in batch] for batch in sampler]
    assert (len(sizes), sorted(itertools.chain(*batches))) == (4, sorted(durations))
    assert all(len(batch) <= sizes[result.bucket_of(max(batch))] for batch in batches)
    assert max(map(len, batches)) == sizes[0]
