"""Trials that take several ranks at once, in the simulated cluster."""

import random

import pytest

from support.simulated import FAST, Cluster, Toy
from warptune.orchestrator.scheduling.commands import Dispatch
from warptune.tasks.core.values import from_key
from warptune.tasks.runner.messages import Outcome


class GangCluster(Cluster):
    """Checks every dispatch. As under MPI, a trial crashes if one of its ranks goes away."""

    def __init__(self, world, shapes, width, nodes, **options):
        super().__init__(world, shapes, **options)
        self.width, self.gangs, self.peers = width, [], {}
        self.scheduler.plans[0].device_op.builds[0].width = lambda g, config: width(g.n, config)
        for node in nodes:
            self.add_rank(FAST, node)

    def _execute(self, command):
        if isinstance(command, Dispatch):
            gang, ranks = command.gang or (command.rank,), self.scheduler.ranks
            assert gang[0] == command.rank
            assert len(set(gang)) == max(
                self.width(command.batch.geometry["n"], j.config["x"]) for j in command.batch.jobs
            )
            assert all(ranks[number].left_at is None for number in gang)
            held = [peer.number for rank in ranks.values() for batch in rank.batches for peer in batch.gang]
            assert len(held) == len(set(held))
            assert all(len(ranks[n].batches) == (n == command.rank) for n in command.gang)
            assert command.gang or command.rank not in held
            self.gangs.append(gang)
            self.peers[command.rank] = gang[1:]
        super()._execute(command)

    def reports(self, rank, batch):
        peers = self.peers[rank]
        for seconds, report in super().reports(rank, batch):
            if any(self.scheduler.ranks[peer].left_at is not None for peer in peers):
                broken = tuple(Outcome(one.job, "launch_error", detail="lost a mate") for one in report.outcomes)
                report = type(report)(outcomes=broken, last=report.last)
            yield seconds, report

    def require_every_trial_once(self, shapes):
        world = self.world
        found = sorted((from_key(one.geometry)["n"], from_key(one.config)["x"], one.status) for one in self.trials)
        assert found == [(n, x, world.status(x)) for n in shapes for x in range(world.configs)]
        assert sorted(self.winners) == [(FAST.id, n, world.best(FAST.id, n)) for n in shapes]


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in (0, 50, 100)], ids=str)
@pytest.mark.slow
def test_mixed_widths_never_share_a_rank_and_survive_faults(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        world = Toy(rng.randint(1, 16), rng.choice([0.002, 0.05, 0.3]), rng.choice([0, 0.05]), rng.random() < 0.6)
        widths, shapes = rng.choice([(1, 2, 4), (2, 3), (4,), (1, 3)]), range(1, rng.randint(2, 5))
        nodes = [rng.choice("ab") for _ in range(max(widths) + rng.randint(0, 3))]
        cluster = GangCluster(world, shapes, lambda n, x, widths=widths: widths[(n + x) % len(widths)], nodes)
        ranks = rng.sample(range(len(nodes)), len(nodes))
        for place, rank in enumerate(ranks):
            if rng.random() < 0.5:
                comes_back = place < max(widths)
                cluster.at(
                    rng.uniform(0, world.configs * world.trial_s),
                    lambda cluster=cluster, rank=rank, back=comes_back: cluster.crash(rank, comes_back=back),
                )
        print("seed", seed)
        cluster.run()
        cluster.require_every_trial_once(shapes)


def test_a_lost_member_is_not_held_against_a_config():
    cluster = GangCluster(Toy(8, 0.3, 0), [1], lambda n, x: 2, "aab")
    cluster.at(0.1, lambda: cluster.crash(cluster.gangs[0][1], comes_back=False, after_s=0.1))
    cluster.run()
    cluster.require_every_trial_once([1])


def test_gangs_stay_on_one_node_and_run_side_by_side():
    cluster = GangCluster(Toy(16, 0.3, 0), [1, 2], lambda n, x: 2, "abab")
    cluster.run()
    assert {frozenset(gang) for gang in cluster.gangs} == {frozenset({0, 2}), frozenset({1, 3})}
    alone = GangCluster(Toy(16, 0.3, 0), [1, 2], lambda n, x: 2, "aa")
    alone.run()
    assert cluster.now < 0.7 * alone.now


def test_a_trial_wider_than_the_run_ends_only_its_geometry():
    cluster = GangCluster(Toy(4), [2, 3], lambda n, x: n, "aa")
    cluster.run()
    fits, too_wide = sorted(cluster.scheduler.states.values(), key=lambda state: state.problem.g.n)
    assert fits.failure is None
    assert "needs 3 ranks at once, and the run has 2" in too_wide.failure.reason
