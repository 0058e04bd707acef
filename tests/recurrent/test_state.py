"""Any nest of tensors is carried, cleared, saved and dealt anew, and a horizon runs back through it."""

import copy
import inspect
import pickle
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn

import tn_lightning as tnl
from tests.recurrent.architectures import PUBLISHED
from tests.recurrent.test_engine import Decay
from tests.recurrent.zoo import (
    RIGHT,
    AroundGRU,
    D,
    DeclaredStart,
    Wrapped,
    alone,
    normalised,
    with_more_state,
)
from tests.resume.support import SaveEverywhere
from tests.support import trainer, weights

NETWORKS = RIGHT | PUBLISHED
descend = partial(torch.optim.SGD, lr=1.0)
frozen = partial(torch.optim.SGD, lr=0.0)
DIFFERENTIABLE = [
    "GRU",
    "tnl.LSTM",
    "convolution",
    "state space",
    "partly declared start",
    "masked attention",
]


def series(lengths, dtype=torch.float32):
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=dtype)
    return [{"input": draw(n, D), "target": draw(n, D)} for n in lengths]


@pytest.mark.parametrize("refill", ["step", "chunk"])
@pytest.mark.parametrize("name", NETWORKS)
def test_each_sequence_gets_what_it_gets_alone(name, refill):
    network, samples = NETWORKS[name]().eval(), series([11, 2, 1, 7, 3, 17, 4, 5])
    data = tnl.SequenceDataModule(predict=samples, lanes=3, chunk=4, refill=refill)
    for output, sample in zip(trainer().predict(tnl.TBPTTEngine(network), data), samples, strict=True):
        tolerance = 5e-3 if name == "log space" else 1e-5
        torch.testing.assert_close(output, alone(network, sample["input"])[0], atol=tolerance, rtol=1e-5)


def test_valid_is_false_on_padding():
    class Sees(nn.GRU):
        def forward(self, input, state, valid):
            self.valid = valid
            return super().forward(input, state)

    engine, seen = tnl.TBPTTEngine(Sees(D, D)), []
    engine.hooks.on_forward(lambda state: seen.append(state.network.valid.T.tolist()))
    trainer().predict(engine, tnl.SequenceDataModule(predict=series([3, 1]), lanes=2, chunk=2))
    assert seen == [[[True, True], [True, False]], [[True]]]


def test_a_scalar_output_is_the_mean_over_a_chunk_that_runs_in_pieces():
    def with_penalty(layer, input, state):
        output, state = layer(input, state)
        return {"values": output, "penalty": output.square().mean()}, state

    def loss(output, target):
        return nn.functional.mse_loss(output["values"], target) + output["penalty"]

    engine, gaps = tnl.TBPTTEngine(Wrapped(nn.GRU(D, D), with_penalty), loss), []
    engine.hooks.on_forward(lambda s: gaps.append(s.output["penalty"] - s.output["values"].square().mean()))
    trainer().fit(engine, tnl.SequenceDataModule(series([3, 1, 6, 2, 4]), lanes=2, chunk=5, refill="step"))
    assert len(gaps) == 2 and max(map(abs, gaps)) < 1e-6


def test_batch_norm_trains_on_a_piece_of_one_position():
    engine = tnl.TBPTTEngine(AroundGRU(after=normalised, norm=nn.BatchNorm1d(D)), nn.MSELoss(), horizon=1)
    fit = trainer()
    fit.fit(engine, tnl.SequenceDataModule(series([1, 4, 3]), lanes=1, chunk=4, refill="step", shuffle=False))
    assert fit.global_step == 2 and engine.network.norm.training


def test_a_parameter_may_be_called_initial_state():
    network = nn.GRU(D, D)
    network.initial_state = nn.Parameter(torch.zeros(1))
    (chunk,) = tnl.SequenceDataModule(val=series([3]), lanes=1, chunk=4).val_dataloader()
    assert torch.equal(tnl.Carry(network)(chunk), network(chunk.input)[0])


def test_a_carry_refuses_what_it_cannot_clear():
    first, second = tnl.SequenceDataModule(val=series([4, 1]), lanes=2, chunk=2).val_dataloader()
    with pytest.raises(ValueError, match="of type int"):
        tnl.Carry(with_more_state(len)())(first)
    carry = tnl.Carry(nn.GRU(D, D))
    carry(first), carry(second)
    first.reset[:] = False
    with pytest.raises(ValueError, match=r"has 1 lanes, but the chunk has 2.*tnl\.Streams"):
        carry(first)


def test_an_initial_state_of_another_size_is_refused():
    class Growing(RIGHT["fixed attention"]):
        def initial_state(self, lanes):
            return tuple(each[:1] for each in super().initial_state(lanes))

    with pytest.raises(ValueError, match="one size throughout"):
        trainer().predict(
            tnl.TBPTTEngine(Growing()), tnl.SequenceDataModule(predict=series([3]), lanes=1, chunk=4)
        )


# The horizon.


@pytest.mark.parametrize(
    ("chunk", "horizon", "gradient"),
    [
        (2, 0, 33.6875),
        (2, 1, 35.21875),
        (2, 2, 35.21875),
        (2, 9, 35.21875),
        (1, 1, 33.6875),
        (1, 2, 35.21875),
    ],
)
def test_the_gradient_runs_back_through_the_horizon(chunk, horizon, gradient):
    sample = {
        "input": torch.tensor([[1.0], [2], [3], [4]]),
        "target": torch.zeros(4, 1),
        "mask": [0, 0, 0, 1],
    }
    engine = tnl.TBPTTEngine(Decay(), lambda h, _: (h**2).mean() / 2, descend, horizon=horizon)
    trainer().fit(engine, tnl.SequenceDataModule([sample], lanes=1, chunk=chunk))
    assert 0.5 - engine.network.a.item() == gradient


def continued(network, input, state):
    masks = {"reset": torch.zeros(len(input), 1) > 0, "valid": torch.ones(len(input), 1) > 0}
    masks = {name: masks[name] for name in inspect.signature(network.forward).parameters.keys() & masks}
    return network(input[:, None], state, **masks)[0][:, 0]


@pytest.mark.parametrize(
    ("name", "horizon"), [*product(DIFFERENTIABLE, [0, 2, 3, 7, 50]), *product(PUBLISHED, [4])]
)
def test_an_accumulated_epoch_has_the_gradient_of_each_piece_with_its_horizon(name, horizon):
    network, samples = NETWORKS[name]().double(), series([11, 2, 1, 7, 14, 4], torch.float64)
    reference, chunks = copy.deepcopy(network), []
    engine = tnl.TBPTTEngine(network, nn.MSELoss(), descend, horizon=horizon)
    engine.hooks.on_sample(lambda state: chunks.append(state.sequence_id))
    data = tnl.SequenceDataModule(samples, lanes=3, chunk=3, refill="step")
    trainer(accumulate_grad_batches=100, precision="64-true").fit(engine, data)

    total = sum(each["target"].numel() for each in samples)
    for number, sample in enumerate(samples):
        input, start = sample["input"], 0
        for steps in filter(None, (int((ids == number).sum()) for ids in chunks)):
            first, stop = max(start - horizon, 0), start + steps
            if first:
                with torch.no_grad():
                    state = alone(reference, input[:first])[1]
                output = continued(reference, input[first:stop], state)
            else:
                output = alone(reference, input[:stop])[0]
            ((output[-steps:] - sample["target"][start:stop]).square().sum() / total).backward()
            start = stop
    descend(reference.parameters()).step()
    torch.testing.assert_close(weights(network), weights(reference), atol=1e-12, rtol=1e-9)


@pytest.mark.parametrize("horizon", [2, 6])
def test_batch_norm_counts_each_chunk_once(horizon):
    statistics = []
    for steps in (0, horizon):
        torch.manual_seed(0)
        network = AroundGRU(after=normalised, norm=nn.BatchNorm1d(D))
        engine = tnl.TBPTTEngine(network, nn.MSELoss(), frozen, horizon=steps)
        trainer().fit(engine, tnl.SequenceDataModule(series([16, 12, 4]), lanes=2, chunk=4, seed=0))
        statistics.append(network.norm.state_dict())
    torch.testing.assert_close(*statistics)


def test_lbfgs_recomputes_the_same_steps_in_every_evaluation():
    engine = tnl.TBPTTEngine(Decay(), nn.MSELoss(), partial(torch.optim.LBFGS, max_iter=3), horizon=2)
    seen = []

    @engine.hooks.on_forward
    def note(state):
        a = state.network.a.item()
        if state.t == 1:
            seen.append(state.output[0].item() - (a * (a + 2) + 3))

    sample = {"input": torch.tensor([[1.0], [2], [3], [4]]), "target": torch.ones(4, 1)}
    trainer().fit(engine, tnl.SequenceDataModule([sample], lanes=1, chunk=2))
    assert len(seen) > 1 and max(map(abs, seen)) < 1e-5


def test_a_state_that_a_hook_sets_is_where_the_horizon_ends():
    engine, outputs = tnl.TBPTTEngine(Decay(), nn.MSELoss(), frozen, horizon=4), []
    engine.hooks.on_sample(lambda state: state.t == 1 and setattr(state, "carry", torch.full((1, 1), 8.0)))
    engine.hooks.on_forward(lambda state: outputs.append(state.output.item()))
    sample = {"input": torch.ones(3, 1), "target": torch.ones(3, 1)}
    trainer().fit(engine, tnl.SequenceDataModule([sample], lanes=1, chunk=1))
    assert outputs == [1, 5, 3.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": -1}, "whole number"),
        ({"horizon": 1.5}, "whole number"),
        ({"horizon": 2, "boundary": "reset"}, "no state for a horizon"),
        ({"horizon": 2, "cuda_graph": True}, "CUDA graph"),
    ],
)
def test_a_horizon_that_cannot_be_had_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tnl.TBPTTEngine(Decay(), **options)


# Checkpoints.


@pytest.mark.parametrize(
    ("name", "horizon"),
    [
        ("state space", 0),
        ("complex", 0),
        ("masked attention", 2),
        ("LSTM with dropout", 5),
        ("declared start", 3),
        ("RWKV", 4),
        ("spiking", 1),
    ],
)
def test_a_run_resumes_exactly_from_between_and_inside_batches(name, horizon):
    def run(path=None, saver=None):
        torch.manual_seed(0)
        engine, norms = tnl.TBPTTEngine(NETWORKS[name](), nn.MSELoss(), horizon=horizon), []
        engine.hooks.on_sample(lambda state: norms.append(repr(state.carry)))
        if saver:
            engine.hooks.on_forward(lambda state: saver.save(state.trainer))
        data = tnl.SequenceDataModule(series([13, 2, 7, 1]), lanes=2, chunk=3, seed=0)
        trainer(callbacks=[saver] if saver else []).fit(engine, data, ckpt_path=path, weights_only=True)
        return weights(engine), norms

    saver = SaveEverywhere("saved")
    whole, carries = run(saver=saver)
    for path in saver.paths[2:9]:
        resumed, seen = run(path)
        assert torch.equal(resumed, whole) and seen == carries[-len(seen) :]


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (2, 3), (3, 2)])
@pytest.mark.parametrize("name", ["state space", "fixed attention", "tnl.LSTM"])
def test_lanes_are_dealt_anew_with_their_horizon(name, before, after):
    network = RIGHT[name]()
    input, ids = torch.randn(9, 6, D), torch.zeros(9, 6, dtype=torch.long)
    reset = (torch.arange(9) == 0)[:, None].repeat(1, 6)
    reset[3, 1::2] = True  # One of two processes has a shorter past.

    def chunk(number, rank=0, world=1):
        fields = {"input": input, "reset": reset, "sequence_id": ids}
        return {key: each[3 * number : 3 * number + 3, rank::world] for key, each in fields.items()}

    def with_gradient(outputs):
        network.zero_grad()
        sum(each.square().sum() for each in outputs).backward()
        return torch.stack(outputs, 2).flatten(1, 2), [each.grad for each in network.parameters()]

    whole, parts = tnl.Carry(network, horizon=4), []
    expected = with_gradient([whole(chunk(number)) for number in range(3)][-1:])
    for rank in range(before):
        carry = tnl.Carry(network, horizon=4)
        carry(chunk(0, rank, before)), carry(chunk(1, rank, before))
        parts.append(carry.save(carry.memory))
    carries = [tnl.Carry(network, horizon=4) for _ in range(after)]
    for rank, carry in enumerate(carries):
        carry.load(parts, rank, after)
    outputs = [carry(chunk(2, rank, after)) for rank, carry in enumerate(carries)]
    torch.testing.assert_close(with_gradient(outputs), expected, atol=1e-4, rtol=1e-4)


def test_a_learned_initial_state_gets_a_gradient_from_every_chunk():
    engine, gradients = tnl.TBPTTEngine(DeclaredStart(), nn.MSELoss()), []
    engine.hooks.on_backward(lambda state: gradients.append(bool(state.network.first.grad.any())))
    trainer().fit(engine, tnl.SequenceDataModule(series([4, 4]), lanes=1, chunk=2))
    assert gradients == [True, False, True, False]


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.usefixtures("lstm_under_autocast")
def test_every_weight_learns_under_a_horizon_in_half_precision(precision):
    network, reached = RIGHT["partly declared start"](), []
    engine = tnl.TBPTTEngine(network, nn.MSELoss(), horizon=2)
    engine.hooks.on_backward(lambda _: reached.append([bool(p.grad.any()) for p in network.parameters()]))
    trainer(precision=precision).fit(engine, tnl.SequenceDataModule(series([9, 2, 4]), lanes=2, chunk=3))
    assert all(reached[0]) and all(map(all, (each[1:] for each in reached)))


def test_a_carry_can_be_pickled_for_another_process():
    first, second = tnl.SequenceDataModule(val=series([4, 1, 2]), lanes=2, chunk=2).val_dataloader()
    carry = tnl.Carry(tnl.Recurrent(DeclaredStart()))
    carry(first)
    assert torch.equal(pickle.loads(pickle.dumps(carry))(second), carry(second))
