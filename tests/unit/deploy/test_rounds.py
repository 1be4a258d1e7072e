"""How often a plan asks each host."""


def asked_by_a_plan(site, monkeypatch):
    hosts = []
    ask = site.ask

    def counting(cluster, queries, together):
        hosts.extend(query.host for query in queries)
        return ask(cluster, queries, together)

    monkeypatch.setattr(site, "ask", counting)
    site.run("plan")
    return sorted(hosts)


def test_a_plan_with_no_change_asks_each_host_once(fake, monkeypatch):
    site = fake().deployed()
    assert asked_by_a_plan(site, monkeypatch) == ["head1", "node1", "node2", "node3"]


def test_only_a_host_that_an_old_release_made_is_asked_again(fake, monkeypatch):
    site = fake().deployed()
    del site.hosts["node2"].commands["mark the host as up to date"]
    assert asked_by_a_plan(site, monkeypatch) == ["head1", "node1", "node2", "node2", "node3"]
