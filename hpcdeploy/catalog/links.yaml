# The largest IP MTU of each kind of link. Above `datagram`, IPoIB needs connected mode.
ethernet: {largest: 9978}
roce: {largest: 9978}
infiniband: {largest: 65520, datagram: 4092}
omnipath: {largest: 65520, datagram: 10236}
