"""The console's documents about a log, as a page would get them."""

import json

from rackward.console.library import Library
from rackward.console.survey import Survey
from rackward.state.cluster import Cluster


class Surveyed:
    def __init__(self, entries=(), now=0.0):
        self.survey, self.cluster, self.now = Survey(), Cluster(), now
        self.library = Library(self.survey, self.cluster, "log")
        for entry in entries:
            self.apply(entry)

    def apply(self, entry):
        self.survey.apply(self.cluster, entry)

    def __getitem__(self, path):
        return json.loads(self.library.get(path, self.now) or "null")

    def changes(self, after):
        return json.loads(self.library.changes(after, self.now))

    def fleet_at(self, seq):
        number = sum(mark["seq"] <= seq for mark in self["tape"]["chunks"]) - 1
        chunk = self[f"tape/{number}"]
        return played([chunk["start"], *(frame for frame in chunk["frames"] if frame["seq"] <= seq)])


def surveyed(fleet):
    return Surveyed(fleet.entries, fleet.world.now)


def played(frames, fleet=None):
    fleet = fleet or {"layouts": {}, "racks": {}, "jobs": {}}
    for frame in frames:
        for part, views in fleet.items():
            for key, view in frame.get(part, {}).items():
                if view is None:
                    del views[key]
                else:
                    views[key] = view
    return fleet
