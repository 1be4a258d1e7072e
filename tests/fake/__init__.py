"""Simulated hosts, for tests that run whole commands in this process. Use the fixture `fake`.

    site = fake(CLUSTER).deployed()
    site.hosts["node1"].files["/etc/hosts"].content = b""
    site.edit(("max_time: 30m", "max_time: 45m"))
    document = site.apply("--yes", code=0)

No script is run. A host remembers which resources it was given, and a guard passes if its resource
is among them. Healing's own code does run, whenever the clock moves: `site.clock.advance(60)`. It
finds the faults in `site.hosts["node1"].faults`. What a script really does is for the lab's
tests.
"""
