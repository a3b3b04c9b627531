"""Loops over time, rolled up again, against eager."""

import dataclasses
import os
import random

import pytest
import torch
import torch.nn.functional as F
from rewriting import With, declines
from subjects import CARD, DEVICE, SPECIAL, Subject, launches
from torch import nn, randn

from burnish.compiler.form import Form
from burnish.graph import rewrites
from burnish.graph.loops import find_loops

pytestmark = pytest.mark.triton


def selective(x, step, b, c):
    step = F.softplus(step)[..., None]
    keep, drive = (
        torch.exp(-step * (1 + torch.arange(b.shape[-1], device=x.device))),
        step * b[:, :, None] * x[..., None],
    )
    h, ys = torch.zeros_like(keep[:, 0]), []
    for t in range(x.shape[1]):
        h = keep[:, t] * h + drive[:, t]
        ys.append((h * c[:, t, None, :]).sum(-1))
    return torch.stack(ys, dim=1)


def read_out_by_products(x, b, c):
    drive, h, ys = x[..., None] * b[:, :, None], torch.zeros_like(b[:, :1]).expand(-1, x.shape[2], -1), []
    for t in range(x.shape[1]):
        h = 0.9 * h + drive[:, t]
        ys.append((h @ c[:, t, :, None])[..., 0])
    return torch.stack(ys, -1)


def advantages(rewards, values, done):
    total, found = torch.zeros_like(rewards[0]), []
    for t in reversed(range(len(rewards))):
        total = rewards[t] - values[t] + 0.9 * done[t].sigmoid() * total
        found.append(total[None])
    return torch.cat(found), total


def spiking(current, v):
    trace = torch.ones_like(v)
    for now in current.unbind(-1):
        v = 0.8 * v + now - trace.tanh()
        trace = 0.5 * trace + v.sigmoid()
    return v + trace


def unread_last_state(current):
    v, spikes = torch.zeros_like(current[0]), []
    for now in current:
        v = 0.9 * v + now
        spikes.append((v - 1).sigmoid())
        v = v - spikes[-1]
        spikes[-1] = spikes[-1] - 0.5
    return torch.stack(spikes)


def matrix_state(q, k, v):
    state, outputs = q.new_zeros(len(q), k.shape[-1], v.shape[-1]), []
    for t in range(q.shape[1]):
        state = 0.9 * state + k[:, t, :, None] * v[:, t, None]
        outputs.append(torch.einsum("bk,bkv->bv", q[:, t], state))
    return torch.stack(outputs, -1)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.input, self.hidden = nn.Linear(14, 40), nn.Linear(20, 40)

    def forward(self, x, h):
        outputs = []
        for now in x:
            gate, new = (self.input(now) + self.hidden(h)).chunk(2, -1)
            h = torch.lerp(h, new.tanh(), gate.sigmoid())
            outputs.append(h)
        return torch.stack(outputs)


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.Linear(34, 20)

    def forward(self, x, h):
        for now in x.unbind(1):
            h = self.both(torch.cat([now, h], 1)).tanh()
        return h


class Stepped(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(14, 20)

    def forward(self, x, h):
        c, outputs = h * 2, []
        for now in x:
            h, c = self.cell(now, (h, c))
            outputs.append(h)
        return torch.stack(outputs), c


def assigned_backwards(rewards, values):
    found, ends, last = torch.zeros_like(rewards), torch.empty_like(rewards), 0
    for t in reversed(range(len(rewards))):
        found[t] = last = rewards[t] - values[t] + 0.9 * values[t].sigmoid() * last
        ends[t : t + 1] = last.tanh()
    return found, ends


def read_back(x):
    out = torch.zeros_like(x)
    for t in range(1, x.shape[1]):
        out[:, t] = 0.9 * out[:, t - 1].float() + x[:, t].float()
    return out


def trajectory(force, x):
    path = [x]
    for now in force:
        path.append(path[-1] + 0.1 * (now - path[-1].sin()))
    return torch.stack(path, 1), torch.stack(path[2:])


def chain_of_tags(scores, moves):
    total = scores[:, 0]
    for t in range(1, scores.shape[1]):
        total = torch.logsumexp(total[:, :, None] + moves + scores[:, t, None], 1)
    return total


def best_path(scores, moves):
    best, back = scores[0], []
    for now in scores[1:]:
        best, previous = (best[..., None] + moves).max(-2)
        best = best + now
        back.append(previous)
    return best, torch.stack(back)


def a_matrix_for_each_row(x, matrices):
    h = x[0]
    for now in x[1:]:
        h = (matrices @ h[..., None])[..., 0].tanh() + now
    return h


def second_order(x):
    y = torch.zeros_like(x)
    for t in range(2, x.shape[1]):
        y[:, t] = 0.3 * x[:, t] + 0.2 * x[:, t - 1] + 0.5 * y[:, t - 1] - 0.2 * y[:, t - 2]
    return y


def coupled(pushes, point):
    path = []
    for push in pushes:
        x, y, z = point.unbind(-1)
        point = point + 0.1 * torch.stack([y - x + push, x * z.sin() - y, (x * y).tanh() - z], -1)
        path.append(point)
    return torch.stack(path)


def covariances(noise, spread, motion):
    for now in noise:
        spread = (motion @ spread @ motion.T).tanh() + now
    return spread


def wide_outputs(x, inner, outer):
    h, outputs = x[0], [x.new_ones(x.shape[1], 300)]
    for now in x:
        h = (now + h @ inner).tanh()
        outputs.append((h @ outer).relu())
    return torch.stack(outputs, 1), outputs[-1], h


LOOPS = {
    "read out by products": lambda n: (read_out_by_products, randn(2, n, 21), randn(2, n, 12), randn(2, n, 12)),
    "two steps back": lambda n: (second_order, randn(40, n + 2)),
    "coordinates that mix": lambda n: (coupled, randn(n, 50), randn(50, 3)),
    "one point": lambda n: (coupled, randn(n), randn(3)),
    "a matrix that mixes both ways": lambda n: (covariances, randn(n, 30, 2, 2), randn(30, 2, 2), randn(2, 2) / 2),
    "outputs too wide for the loop": lambda n: (wide_outputs, randn(n, 3, 16), randn(16, 16) / 4, randn(16, 300)),
    "assigned backwards": lambda n: (assigned_backwards, randn(n + 1, 70), randn(n + 1, 70)),
    "read back": lambda n: (read_back, randn(3, n + 1, 20)),
    "stacks with the first state, and without the second": lambda n: (trajectory, randn(n, 3, 20), randn(3, 20)),
    "sums over pairs": lambda n: (chain_of_tags, randn(3, n, 9), randn(9, 9)),
    "best of pairs": lambda n: (best_path, randn(n, 2, 12), randn(12, 12)),
    "one row of pairs": lambda n: (best_path, randn(n, 5), randn(5, 5)),
    "a matrix for each row": lambda n: (a_matrix_for_each_row, randn(n, 3, 6), randn(3, 6, 6) / 3),
    "input joined to the state": lambda n: (Joined(), randn(3, n, 14), randn(3, 20)),
    "one row": lambda n: (Gated(), randn(n, 1, 14), randn(1, 20)),
    "library cell": lambda n: (Stepped(), randn(n, 17, 14), randn(17, 20)),
    "selective scan": lambda n: (selective, randn(2, n, 21), randn(2, n, 21), randn(2, n, 12), randn(2, n, 12)),
    "a short state": lambda n: (selective, randn(2, n, 21), randn(2, n, 21), randn(2, n, 4), randn(2, n, 4)),
    "backwards": lambda n: (advantages, randn(n, 5, 31), randn(n, 5, 31), randn(n, 5, 1)),
    "two states, no stack": lambda n: (spiking, randn(3, 50, n), randn(3, 50)),
    "a last step that is partly dead": lambda n: (unread_last_state, randn(n, 3, 50)),
    "matrix state": lambda n: (matrix_state, randn(3, n, 12), randn(3, n, 12), randn(3, n, 21)),
    "gated cell": lambda n: (Gated(), randn(n, 19, 14), randn(19, 20)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.sampled
def test_a_loop_is_one_kernel_whatever_its_length(name, dtype):
    lengths = []
    for steps in (9, 14):
        model, *inputs = LOOPS[name](steps)
        subject = Subject(model.to(dtype) if isinstance(model, nn.Module) else model, *(x.to(dtype) for x in inputs))
        subject.cut(rewrites.apply(subject.graph, rewrites.stack_assignments) or subject.graph)
        candidate = subject.assert_right(trials=SPECIAL) if steps == 9 else subject.candidate()
        assert launches(candidate).count("loop_kernel") == 1 and subject.left_to_pytorch == []
        lengths.append(candidate.modules["region_0"].partition("def loop_kernel")[2].partition("\n\n\n")[0].count("\n"))
    assert abs(lengths[0] - lengths[1]) <= 2


def test_steps_may_be_concatenated_under_another_name():
    def running(x):
        states = [x[:, :1]]
        for t in range(11):
            states.append(states[-1].tanh() + x[:, t : t + 1])
        return torch.concat(states, 1)

    assert launches(Subject(running, randn(3, 11, 7)).assert_right()) == ["loop_kernel"]


def test_what_is_spread_out_for_a_loop_is_not_stored():
    def block(x, weight, b, c):
        return selective(x, x @ weight, b, c)

    subject = Subject(block, randn(2, 9, 300), randn(300, 300) / 17, randn(2, 9, 12), randn(2, 9, 12))
    assert {subject.graph.metas[name].numel for name in subject.layout.regions[0].outputs} == {2 * 9 * 300}


def test_layers_of_neurons_take_turns():
    def spiking_layers(x, weight):
        first, second, outputs = torch.zeros_like(x[0]), x.new_zeros(x.shape[1], 5), []
        for now in x:
            first = 0.8 * first + now
            second = 0.9 * second + first.sigmoid() @ weight
            outputs.append(second)
        return torch.stack(outputs), first

    candidate = Subject(spiking_layers, randn(9, 2, 300), randn(300, 5)).assert_right(trials=SPECIAL)
    assert sum("loop_kernel" in kernel for kernel in launches(candidate)) == 2


@pytest.mark.slow
def test_a_loop_that_no_kernel_holds_is_compiled_unrolled():
    def mixing(x):
        h = x[0]
        for now in x[1:]:
            h = (h - h.mean(0) - h.mean(1, keepdim=True) + now).tanh()
        return h

    subject = Subject(mixing, randn(10, 70, 80))
    assert any(find_loops(subject.graph, subject.graph.nodes)) and "loop_kernel" not in launches(subject.assert_right())


def test_no_rewrite_changes_some_steps_of_a_loop():
    def scaled(x, weight):
        for _ in range(8):
            x = x + 0.1 * F.linear(x.tanh(), weight)
        return x

    assert declines("fold_scales", With(lambda weight, x: scaled(x, weight), randn(8, 8)), randn(90, 8))


LAYERS = {
    "gru": (lambda: nn.GRU(13, 20, 2, batch_first=True, bidirectional=True), [(3, 6, 13), (4, 3, 20)], 4),
    "lstm": (lambda: nn.LSTM(13, 24, 2), [(7, 18, 13)], 2),
    "projected lstm": (lambda: nn.LSTM(13, 24, proj_size=17, bidirectional=True), [(5, 2, 13)], 2),
    "unbatched rnn": (lambda: nn.RNN(9, 33, bias=False, nonlinearity="relu"), [(11, 9)], 1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled
def test_a_recurrent_layer_is_one_kernel_for_each_direction(name, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    make, shapes, loops = LAYERS[name]
    subject = Subject(make().to(dtype), *(randn(shape).to(dtype) for shape in shapes))
    assert sum("loop_kernel" in kernel for kernel in launches(subject.candidate())) == loops
    for place in (0, -1):
        subject.assert_right(subject.tuned(lambda key, menu, place=place: menu.seeds[place if "loop" in key else 0]))


SPREAD = {  # with the number of wavefronts on a card of 8 multiprocessors
    "both directions": (*LAYERS["gru"][:2], 2),
    "stacked": (lambda: nn.LSTM(13, 24, 3), [(4, 7, 13)], 1),
    "too deep for one": (lambda: nn.GRU(5, 70, 3, bias=False, batch_first=True), [(2, 3, 5), (3, 2, 70)], 2),
    "many rows, one step": (lambda: nn.LSTM(5, 16, 2), [(1, 21, 5)], 1),
    "one row": (*LAYERS["unbatched rnn"][:2], 1),
    "too wide for a loop": (lambda: nn.RNN(4, 300), [(2, 3, 4)], 1),
}


@pytest.mark.parametrize(("name", "dtype"), list(zip(SPREAD, [torch.float32, torch.bfloat16, torch.float16] * 2)))
def test_layers_are_spread_over_the_card(name, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    (make, shapes, fronts), card = SPREAD[name], dataclasses.replace(CARD, processors=8)
    subject = Subject(make().to(dtype), *(randn(shape).to(dtype) for shape in shapes), card=card)
    for place in (0, -1)[: 1 + (DEVICE != "cpu")]:
        pick = lambda key, menu, place=place: menu.seeds[place if "wavefront" in key else 0]  # noqa: E731
        candidate = subject.assert_right(subject.tuned(pick, Form(spreads=True)))
        assert sum("wavefront" in kernel for kernel in launches(candidate)) == fronts


def test_layers_that_no_loop_holds_stay_with_pytorch():
    assert Subject(nn.GRU(4, 600), randn(3, 2, 4)).left_to_pytorch == ["gru"]


def test_a_loop_whose_middle_is_read_stays_unrolled():
    def leaky(x):
        states = [x[0] * 2]
        for now in x[1:]:
            states.append(states[-1].tanh() + now)
        return states[-1] * states[5]

    subject = Subject(leaky, randn(12, 40))
    assert not list(find_loops(subject.graph, subject.graph.nodes))
    subject.assert_right()


STEPS = [
    lambda a, b: 0.5 * a + b.tanh(),
    lambda a, b: a.sigmoid() * b,
    lambda a, b: torch.lerp(a, b, 0.3),
    lambda a, b: a.sin() - b.mean(-1, keepdim=True),
    lambda a, b: (a + b).softmax(-1),
    lambda a, b: torch.maximum(a, b) / 2,
    lambda a, b: a.flip(-1).tanh() + b,
    lambda a, b: (a[..., None] * b[..., None, :]).sin().amax(-2),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("BURNISH_TEST_PROGRAMS", "10"))))
def test_random_loops(seed):
    draw = random.Random(seed)
    choose, time, backwards = draw.choice, draw.randrange(2), draw.random() < 0.3
    body = [(draw.randrange(2), choose([*STEPS, None]), *draw.sample(range(3), 2)) for _ in range(choose([1, 2, 4]))]
    kept, ends = draw.randrange(len(body)), choose([(), (), (0,), (0, 1)])

    assigns, turned, lag = choose([False, True]), choose([1, -1]), choose([0, 0, 2, 3])

    def loop(x, first, weight):
        values, outputs = [first, torch.zeros_like(first), None], [first.cos()] * lag
        for now in x.unbind(time)[:: -1 if backwards else 1]:
            values[2] = now + outputs[-lag] / 2 if lag else now
            for place, (target, step, a, b) in enumerate(body):
                values[target] = step(values[a], values[b]) if step else (values[a] @ weight + values[b]).tanh()
                outputs += [values[target]] * (place == kept)
        whole = torch.stack(outputs[::turned], time)
        if assigns:
            whole = torch.empty_like(whole)
            for place, output in enumerate(outputs[::turned]):
                whole[(slice(None),) * time + (place,)] = output
        return whole, *(values[end] + 1 for end in ends)

    rows, width = choose([1, 3, 18]), choose([3, 12, 20])
    subject = Subject(loop, randn(10, rows, width).transpose(0, time), randn(rows, width), randn(width, width) / width)
    subject.cut(rewrites.apply(subject.graph, rewrites.stack_assignments) or subject.graph)
    subject.assert_right(subject.first(), constant=True)
