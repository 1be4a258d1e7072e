"""An InfiniBand fabric made from a list of cables, as ibstat and ibnetdiscover print it."""

import zlib

from hpcdeploy.agent.probe.command import Output


def guid(name):
    return f"{zlib.crc32(name.encode()):016x}"


def units(*groups, rails=2, spine="spine"):
    """Each group of hosts has a leaf for each rail. An adapter is `HOST mlx5_N`."""
    cables = []
    for hosts in groups:
        for rail in range(rails):
            leaf = f"leaf-{hosts[0]}-{rail}"
            cables += [(leaf, spine), *((leaf, f"{host} mlx5_{rail}") for host in hosts)]
    return cables


class Fabric:
    """The adapters' descriptions name no host, as before rdma-ndd has run."""

    def __init__(self, cables):
        self.cables = cables
        self.scans = 0

    def ibstat(self, host):
        return "".join(
            f"CA '{end.split()[1]}'\n\tPort 1:\n\t\tState: Active\n\t\tRate: 400\n"
            f"\t\tPort GUID: 0x{guid(end)}\n\t\tLink layer: InfiniBand\n"
            for _, end in self.cables
            if end.startswith(f"{host} ")
        )

    def ask(self, host, question):
        self.scans += 1
        neighbours = {}
        for one, other in self.cables:
            neighbours.setdefault(one, []).append(other)
            neighbours.setdefault(other, []).append(one)
        reached = [f"{host} {question.script.split('-C ')[1].split()[0]}"]
        seen, text = set(reached), "# Topology file: generated\n"
        for node in reached:
            reached += [other for other in neighbours[node] if other not in seen]
            seen.update(neighbours[node])
            if " " not in node:
                text += f'\nSwitch\t65 "S-{guid(node)}"\t\t# "{node}" enhanced port 0 lid 1 lmc 0\n'
                for port, far in enumerate(neighbours[node], 1):
                    own = guid(far)
                    end = f'"H-{own}"[1]({own}) ' if " " in far else f'"S-{own}"[1]'
                    text += f'[{port}]\t{end}\t\t# "MT4129 ConnectX7" lid 2 4xNDR\n'
        return Output(0, text, "")
