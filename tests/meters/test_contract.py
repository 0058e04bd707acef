"""What every meter promises, checked for each case against its reference."""

import copy
import io
import pickle

import pytest
import torch
import torchmetrics

import tn_lightning as tnl
from tests.meters.cases import CASES, assert_same, feed
from tn_lightning.meters.state import restore, snapshot


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def on(device, inputs):
    return [tensor.to(device) for tensor in inputs]


def halves(inputs):
    return [tensor[:20] for tensor in inputs], [tensor[20:] for tensor in inputs]


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_every_meter_has_a_case():
    tested = {type(case.make()).__name__ for case in CASES.values()}
    assert set(tnl.meters.__all__) - tested == {"Meter", "TimeMeter"}


def test_any_batching_and_order_give_the_reference(case, place):
    inputs = case.inputs()
    expected = case.expected(inputs)
    for size in (48, 7, 1):
        assert_same(feed(case.make().to(place), on(place, inputs), size).value(), expected, case.tolerance)
    if case.order_free:
        order = torch.randperm(48)
        assert_same(
            feed(case.make(), on(place, [x[order] for x in inputs]), 5).value(), expected, case.tolerance
        )


def test_many_small_batches_agree_with_one_large_one(case, place):
    inputs = on(place, case.inputs(300))
    assert_same(feed(case.make(), inputs, 1).value(), feed(case.make(), inputs).value(), case.tolerance)


def test_nothing_seen_gives_the_documented_value(case, place):
    meter, inputs = case.make().to(place), on(place, case.inputs())
    assert isinstance(meter, torchmetrics.Metric)
    assert_same(meter.value(), case.empty)
    meter.add(*(tensor[:0] for tensor in inputs))
    assert_same(meter.value(), case.empty)
    feed(meter, inputs).reset()
    assert_same(meter.value(), case.empty)
    assert not meter.update_called


def test_the_models_precision_changes_nothing(case, place):
    inputs = case.inputs()
    expected = case.expected(inputs)
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        meter = case.make()
        model = torch.nn.ModuleList([meter]).to(place, dtype)
        with torch.autocast(place, torch.bfloat16):
            for half in halves(on(place, inputs)):
                feed(meter, [x.to(dtype) if x.is_floating_point() else x for x in half], 9)
                model.to(dtype)
            assert_same(meter.value(), expected, case.tolerance)


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.numpy,
        torch.Tensor.tolist,
        list,
        lambda x: x.flip(0).numpy()[::-1],
        lambda x: x.numpy().astype(x.numpy().dtype.newbyteorder(">"), order="F"),
        lambda x: x if x.is_floating_point() else x.to(torch.int16),
        lambda x: x.float(),
    ],
    ids=["numpy", "lists", "lists of tensors", "reversed strides", "big-endian columns", "int16", "floats"],
)
def test_inputs_may_be_of_any_kind(case, convert):
    inputs, meter = case.inputs(), case.make()
    meter.add(*map(convert, inputs))
    assert_same(meter.value(), case.expected(inputs), case.tolerance)


def test_inputs_may_have_leading_axes(case, place):
    inputs, meter = case.inputs(), case.make()
    shaped = [x.unflatten(0, (4, 12)).transpose(0, 1).contiguous().transpose(0, 1) for x in on(place, inputs)]
    meter.add(*(shaped if case.leading_axes else on(place, inputs)))
    assert_same(meter.value(), case.expected(inputs), case.tolerance)


def test_host_and_device_inputs_mix(case, place):
    inputs, meter = case.inputs(), case.make()
    first, second, third = zip(*(tensor.split(16) for tensor in inputs), strict=True)
    meter.add(*(tensor.numpy() for tensor in first))
    meter.add(second[0].to(place), *(tensor.numpy() for tensor in second[1:]))
    meter.add(*(tensor.numpy() for tensor in third))
    assert_same(meter.value(), case.expected(inputs), case.tolerance)
    assert_same(meter.cpu().value(), case.expected(inputs), case.tolerance)


def test_nothing_keeps_a_graph_or_shares_memory(case, place):
    inputs, meter = case.inputs(), case.make().to(place)
    for size in (48, 1):
        meter.reset()
        given = [x.to(place, copy=True).requires_grad_(x.is_floating_point()) for x in inputs]
        feed(meter, given, size)
        for tensor, original in zip(given, inputs, strict=True):
            assert torch.equal(tensor.cpu(), original)
            tensor.detach().fill_(1)
        for result in torch.utils._pytree.tree_leaves([meter.compute(), meter.value(), snapshot(meter)]):
            if isinstance(result, torch.Tensor):
                assert not result.requires_grad
                result.fill_(7)
        assert_same(meter.value(), case.expected(inputs), case.tolerance)


def test_copies_go_on_by_themselves_to_the_same_bits(case, place):
    first, second = halves(on(place, case.inputs()))
    meter = feed(case.make().to(place), first, 3)
    before = meter.value()
    loaded, restored = feed(meter.clone(), second), feed(case.make().to(place), second)
    loaded.compute(), restored.compute()
    loaded.load_state_dict(through_a_file(meter.state_dict()))
    restore(restored, [through_a_file(snapshot(meter))])
    copies = [pickle.loads(pickle.dumps(meter)), meter.clone(), copy.deepcopy(meter), loaded, restored]
    values = [feed(each, second, 3).value() for each in copies]
    assert_same(meter.value(), before)
    feed(meter, second, 3)
    for value in values:
        assert_same(value, meter.value())


def test_states_merge(case, place):
    inputs = case.inputs(20)
    parts = [feed(case.make(), on(place, [x[cut] for x in inputs])) for cut in (slice(10), slice(10, 20))]
    expected = case.expected(inputs) if case.order_free else feed(tnl.AverageValueMeter(), inputs).value()
    merged = case.make().to(place)
    restore(merged, [snapshot(case.make()), snapshot(parts[0]), snapshot(case.make()), snapshot(parts[1])])
    assert_same(merged.value(), expected, case.tolerance)
    for other in (parts[1], parts[1].metric_state):
        merged = parts[0].clone()
        merged.merge_state(other)
        assert_same(merged.value(), expected, case.tolerance)


def test_calling_gives_the_batchs_value_and_counts_it_once(case, place):
    inputs, meter = case.inputs(), case.make().to(place)
    for half in halves(on(place, inputs)):
        assert_same(meter(*half), feed(case.make(), half).compute())
    assert meter.update_count == 2
    assert_same(meter.value(), case.expected(inputs), case.tolerance)


def test_inference_mode_leaves_no_trace(case, place):
    inputs, meter = case.inputs(), case.make()
    first, second = halves(on(place, inputs))
    for move in (False, True):
        with torch.inference_mode():
            (meter.to(place) if move else meter).reset()
            feed(meter, first).compute()
            if move:
                restore(meter, [snapshot(meter)] + [snapshot(case.make())] * case.order_free)
        assert_same(feed(meter, second).value(), case.expected(inputs), case.tolerance)


def test_it_works_in_a_collection(case):
    inputs = case.inputs()
    collection = torchmetrics.MetricCollection({"one": case.make(), "two": case.make()}, prefix="val/")
    for half in halves(inputs):
        collection.update(*half)
    assert all(key.startswith("val/") for key in collection.compute())
    for name in ("one", "two"):
        assert_same(collection[name].value(), case.expected(inputs), case.tolerance)


def test_a_running_window_holds_the_last_batches(case, place):
    inputs = on(place, case.inputs(20))
    running = torchmetrics.wrappers.Running(case.make(), window=2).to(place, torch.bfloat16)
    for start in range(0, 20, 5):
        batch = [each[start : start + 5] for each in inputs]
        running(*batch) if start == 10 else running.update(*batch)
        expected = feed(case.make(), [each[max(0, start - 5) : start + 5] for each in inputs]).compute()
        assert_same(running.to(place).compute(), expected, case.tolerance)


def test_add_reads_no_value_from_a_device(case, tensors_stay_tensors):
    # A meta tensor has no values, so reading one raises.
    inputs = on("meta", case.inputs(2))
    meter = case.make()
    for _ in range(2):
        meter.add(*inputs)
    assert meter.update_count == 2


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_add_does_not_wait_for_the_gpu(case, home):
    inputs, meter = case.inputs(600), case.make().to(home)
    given = on("cuda", inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        feed(meter, [x[:300] for x in given], 1)
        feed(meter, [x[300:] for x in given])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(meter.value(), case.expected(inputs), case.tolerance)
