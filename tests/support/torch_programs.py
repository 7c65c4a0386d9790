"""Random PyTorch programs, run through asyncuda from several tasks and then plainly on one thread.

    PYTHONPATH=tests python -m support.torch_programs FIRST_SEED COUNT

Each step takes a ticket from a counter on the device, so the order of the turns shows without any
help from asyncuda. The plain run follows the tickets, and must arrive at the same values.
"""

import asyncio
import random
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch

import asyncuda

WIDTH = 16
ROWS = (4, 2048)  # A call with the larger batch waits for an upload, so the loop launches it.


class World:
    """All of a program's state. Each step takes a batch, and returns its ticket and a value."""

    def __init__(self, seed, where):
        torch.manual_seed(seed)
        nn = torch.nn
        layers = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)
        self.model, self.where = nn.Sequential(*layers).to(where).eval(), where
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        self.clock, self.total = torch.zeros((), device=where), torch.zeros(WIDTH, device=where)
        self.cache, self.temperature = torch.zeros(0, WIDTH, device=where), 1.0

    def delay(self):
        if self.where == "cuda":
            torch.cuda._sleep(200_000)

    def ticket(self):
        old = self.clock.clone()
        self.delay()
        return self.clock.copy_(old + 1).clone()

    def infer(self, x):
        """In evaluation it writes nothing, so its place lies between two tickets."""
        ticket = self.ticket() if self.model.training else self.clock + 0.5
        with torch.no_grad():
            hidden = self.model[:2](x)
            self.delay()
            return ticket, self.model[2:](hidden) / self.temperature

    def accumulate(self, x):
        return self.ticket(), self.total.mul_(0.5).add_(x[0]).clone()

    def train(self, x):
        ticket = self.ticket()
        self.optimizer.zero_grad()
        loss = self.model(x).square().mean()
        loss.backward()
        self.delay()
        self.optimizer.step()
        return ticket, loss.detach()

    def reload(self, x):
        state = {
            key: value * 0 + x[0, 0].abs() for key, value in self.model[0].state_dict().items()
        }
        self.model[0].load_state_dict(state, strict=False)
        ticket = self.ticket()
        self.model[3].load_state_dict(state)
        return ticket, x[0]

    def drop_out(self, x):
        return self.ticket(), torch.nn.functional.dropout(x + self.total)

    def remember(self, x):
        self.cache = torch.cat([self.cache, x[:2]])
        return self.ticket(), self.cache.sum(0)

    def move_on(self, x, how):
        if how == 0:
            self.model.train(not self.model.training)
        elif how == 1:
            self.temperature += 1
        else:
            self.model[3].weight.data = self.model[3].weight.data * 2
        return self.ticket(), x[0]

    def state(self):
        return [self.model.state_dict(), self.clock, self.total, self.cache]


@dataclass
class Step:
    task: int
    name: str
    x: torch.Tensor
    extra: tuple
    autocast: bool
    outcome: object = None  # An operation, and later its ticket and value.


class Program:
    def __init__(self, gpu, seed, counts):
        self.gpu, self.seed, self.counts = gpu, seed, counts
        self.dice, self.where = random.Random(seed), "cpu" if gpu.simulated else "cuda"
        self.batches = torch.Generator().manual_seed(seed)
        self.world, self.steps, self.runs, self.graphs = World(seed, self.where), [], [], {}
        self.moves = 0

    def autocast(self, step):
        return torch.autocast(self.where, torch.bfloat16, step.autocast)

    async def check(self):
        await asyncio.gather(*map(self.task, range(self.dice.randint(2, 4))))
        for step in self.steps:
            await self.settle(step)
        taken = [step for step in self.steps if step.outcome is not None]
        for task in {step.task for step in taken}:
            tickets = [step.outcome[0].item() for step in taken if step.task == task]
            assert tickets == sorted(tickets), "A task's turns were out of order."
        plain = World(self.seed, self.where)
        for step in sorted(taken, key=lambda step: step.outcome[0].item()):
            with self.autocast(step):
                expected = getattr(plain, step.name)(step.x.to(self.where), *step.extra)
            torch.testing.assert_close(step.outcome, expected, msg=lambda text: f"{step}: {text}")  # noqa: B023
        torch.testing.assert_close(self.world.state(), plain.state())

    async def task(self, number):
        dice = self.dice
        for _ in range(dice.randint(3, 10)):
            way = dice.choice(
                [self.by_run, self.by_run, self.by_graph, self.by_graph, self.eagerly]
            )
            names = ["infer", "infer", "accumulate"]
            if way != self.by_graph:
                names += ["train", "train", "reload", "drop_out", "remember", "move_on"]
            name, x = (
                dice.choice(names),
                torch.randn(dice.choice(ROWS), WIDTH, generator=self.batches),
            )
            step = Step(number, name, x, (dice.randrange(3),) * (name == "move_on"), False)
            step.autocast = name == "infer" and dice.random() < 0.3
            self.moves += name == "move_on"
            await way(step)
            self.steps.append(step)
            torch.full_like(x, 1e9, device=self.where)  # It takes the place of any dropped tensor.
            if isinstance(step.outcome, asyncuda.Op) and dice.random() < 0.1:
                step.outcome.cancel()
            if dice.random() < 0.5:
                await self.settle(step)
            await asyncio.sleep(0)

    async def by_run(self, step):
        fn = partial(getattr(self.world, step.name), step.x.to(self.where), *step.extra)
        with self.autocast(step), self.gpu.priority(self.dice.choice(["normal", "normal", "high"])):
            step.outcome = self.gpu.run(fn)
        self.runs.append(step.outcome)

    async def by_graph(self, step):
        key = step.name, len(step.x), step.autocast
        if key not in self.graphs or self.dice.random() < 0.2 * self.moves:
            capturing = asyncio.ensure_future(self.capture(step))
            self.runs.append(capturing)
            self.graphs[key] = await capturing
        step.outcome = self.graphs[key](step.x.numpy())

    async def capture(self, step):
        def fn(x):
            with self.autocast(step):
                return method(x)

        method = getattr(self.world, step.name)
        return await self.gpu.capture(fn, step.x.numpy(), convert=asyncuda.to_torch)

    async def eagerly(self, step):
        """It awaits the runs that it conflicts with, and its own task's calls."""
        for earlier in self.steps:
            if earlier.task == step.task:
                await self.settle(earlier)
        while self.runs:
            with suppress(asyncuda.AbortedError):
                await (last := self.runs[-1])
            self.runs[:] = [each for each in self.runs if each is not last]
        with self.autocast(step):
            step.outcome = getattr(self.world, step.name)(step.x.to(self.where), *step.extra)
        self.counts["eager"] += 1

    async def settle(self, step):
        op = step.outcome
        if not isinstance(op, asyncuda.Op):
            return
        try:
            step.outcome = tuple(map(asyncuda.to_torch, await op))
            self.counts["graph" if "graph" in repr(op) else "run"] += 1
        except asyncuda.AbortedError as error:
            assert "was cancelled" in str(error)
            step.outcome = None
        except asyncuda.AsyncudaError as error:
            assert "was changed before" in str(error) or (self.moves and "again" in str(error))
            step.outcome = None
            self.counts["refused"] += 1


async def check_programs(gpu, seeds):
    counts = Counter()
    for seed in seeds:
        try:
            await Program(gpu, seed, counts).check()
        except BaseException as error:
            error.add_note(f"In the program of seed {seed}")
            raise
    return counts


async def main(first, count):
    async with asyncuda.open() as gpu:
        counts = await check_programs(gpu, range(first, first + count))
    print(f"Seeds {first} to {first + count - 1} agree with PyTorch: {dict(counts)}")


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
