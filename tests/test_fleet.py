"""Many cards: each job runs whole on one, and a lost worker loses no result."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass, field

import pytest
import torch
from commands import ROOT, environment, write

from burnish import BurnishError
from burnish.search import fleet
from burnish.search.fleet import ATTEMPTS, Fleet
from burnish.search.records import read_records
from burnish.search.station import StationAbsent, StationLost

OFFLINE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@dataclass
class Scripted:
    name: str
    lives: int = 0  # how many successors it has
    seats: int = 1
    ran: list = field(default_factory=list)

    def successor(self, wanted):
        return Scripted(self.name, self.lives - 1, self.seats, self.ran) if self.lives else None


def test_every_seat_of_every_station_is_used_at_once():
    together = threading.Barrier(5, timeout=30)

    def work(station, job):
        together.wait()
        station.ran.append(job)
        return job * job

    stations = [Scripted("a", seats=2), Scripted("b", seats=3)]
    assert Fleet(stations).map(work, range(10), None, seats=None) == [job * job for job in range(10)]
    assert [len(station.ran) for station in stations] == [4, 6]


def test_the_job_of_a_lost_station_goes_to_another():
    taken = threading.Event()

    def work(station, job):
        if station.name == "lost":
            taken.set()
            raise StationLost("gone")
        taken.wait(30)
        return job

    assert Fleet([Scripted("lost"), Scripted("sound")]).map(work, range(6), None) == [*range(6)]
    with pytest.raises(BurnishError, match="Every worker was lost, with 6 jobs left"):
        Fleet([Scripted("lost", lives=1)]).map(work, range(6), None)


def test_a_job_that_kills_its_stations_is_given_up():
    def work(station, job):
        station.ran.append(job)
        if job == 1:
            raise StationLost("gone")
        return job

    station = Scripted("a", lives=10)
    answers = Fleet([station]).map(work, range(3), lambda station, job, reason: reason)
    assert answers == [0, f"Its worker was lost {ATTEMPTS} times: gone", 2] and station.ran.count(1) == ATTEMPTS


def test_stations_that_were_gone_already_do_not_count_against_a_job():
    def work(station, job):
        if station.lives:
            raise StationAbsent("gone")
        return job

    assert Fleet([Scripted("a", lives=2 * ATTEMPTS)]).map(work, range(2), None) == [0, 1]


def test_a_fault_in_the_work_is_raised():
    with pytest.raises(ZeroDivisionError):
        Fleet([Scripted("a"), Scripted("b")]).map(lambda station, job: 1 / job, [2, 1, 0, 3], None)


def test_all_gives_each_card_a_station_and_its_share_of_the_cores(monkeypatch):
    monkeypatch.setattr(fleet, "LocalStation", lambda *arguments: arguments)
    monkeypatch.setattr(fleet.cards, "cores", lambda: 16)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BurnishError, match="PyTorch sees none"):
        Fleet.of("all")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert Fleet.of("all").stations == [("cuda:0", 8, None), ("cuda:1", 8, None)]


@pytest.mark.slow
def test_a_real_ray_cluster_that_loses_a_node(tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs Ray")
    if not all(map(shutil.which, ("unshare", "ip"))) or subprocess.run([*OFFLINE, "true"]).returncode:
        pytest.skip("Ray is started only in a network namespace, and none can be made here")
    for number in range(4):
        source = f"""
            import os, pathlib, time, torch

            folder = pathlib.Path({str(tmp_path)!r})
            while {number} > 1 and not (folder / "go").exists():
                (folder / f"waiting-{{os.getpid()}}").touch()
                time.sleep(0.1)

            Model = torch.nn.ReLU

            def get_inputs():
                return [torch.randn(8, {number} + 1)]
        """
        write(tmp_path / f"suite/{number}.py", source)
    with tempfile.TemporaryDirectory() as short:  # for Ray's sockets
        done = subprocess.run(
            [*OFFLINE, sys.executable, ROOT / "tests/cluster.py", tmp_path],
            env=environment(RAY_TMPDIR=short, HOME=short),
            capture_output=True,
            text=True,
            timeout=400,
        )
    assert done.returncode == 0, done.stderr
    records = read_records([tmp_path / "results.jsonl"]).values()
    assert sorted(record.problem for record in records if record.timings) == ["0", "1", "2", "3"]
    assert len((tmp_path / "results.jsonl").read_text().splitlines()) == 4
