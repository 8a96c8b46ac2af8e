"""What a Kernel Tuner cache does for a later run."""

import json

from support.simulated import FAST, OPERATION_NAME, Cluster, Toy
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.merge import merge


class Needle(Toy):
    def time_us(self, device, n, x):
        return 50 if x == 137 else 100 + x % 7


def test_an_imported_cache_leads_the_search_to_its_winner_which_is_measured_again(tmp_path):
    world = Needle(300)
    entries = {str(x): {"x": x, "time": world.time_us("", 8, x)} for x in range(400)}
    header = {"device_name": "Theirs", "kernel_name": OPERATION_NAME, "problem_size": [8, 1], "tune_params_keys": ["x"]}
    (tmp_path / "cache.json").write_text(json.dumps(header | {"tune_params": {"x": [0]}, "cache": entries}))
    merge([tmp_path / "cache.json"], tmp_path / "db")

    def winner(db):
        cluster = Cluster(world, [8], db=db, strategy="auto", budget=10)
        cluster.add_rank(FAST)
        cluster.run()
        assert len(cluster.trials) == 10
        return cluster.winners[0][2]

    assert winner(None) != 137 == winner(PerfDb.open(tmp_path / "db"))
