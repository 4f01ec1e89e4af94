"""The devices that each node's ResourceSlices publish."""

from collections import defaultdict

from rackward.adapters.kubernetes.observe.devices.objects import Device, DeviceId, ResourceSlice, SliceSpec

Stock = dict[DeviceId, Device]
_PoolId = tuple[str, str]  # driver and name
ANY_NODE = ""


class Supply:
    def __init__(self) -> None:
        self._pool_of: dict[str, _PoolId] = {}  # by slice
        self._slices: defaultdict[_PoolId, dict[str, SliceSpec]] = defaultdict(dict)
        self._node_of: dict[_PoolId, str] = {}
        self._now: defaultdict[str, dict[_PoolId, Stock]] = defaultdict(dict)
        self._fullest: defaultdict[str, dict[_PoolId, Stock]] = defaultdict(dict)

    def on(self, node: str) -> Stock:
        return {key: each for stock in self._now.get(node, {}).values() for key, each in stock.items()}

    def once_on(self, node: str) -> Stock:
        """With those that have gone since, as all do while their driver restarts."""
        return {key: each for stock in self._fullest.get(node, {}).values() for key, each in stock.items()}

    def node_of(self, device: DeviceId) -> str:
        return self._node_of.get(device[:2], ANY_NODE)

    def forget(self, node: str) -> None:
        """Another machine may come to have the name of a node that was deleted."""
        self._fullest.pop(node, None)
        if now := {pool: stock for pool, stock in self._now.pop(node, {}).items() if stock}:
            self._now[node], self._fullest[node] = now, dict(now)

    def put(self, name: str, item: ResourceSlice | None) -> set[str]:
        """Takes a slice, or its deletion. Returns the nodes that it bears on."""
        pools = []
        if pool := self._pool_of.pop(name, None):
            del self._slices[pool][name]
            pools.append(pool)
        if item is not None:
            pool = self._pool_of[name] = (item.spec.driver, item.spec.pool.name)
            self._slices[pool][name] = item.spec
            pools.append(pool)
        return {node for pool in set(pools) for node in self._read(pool)}

    def _read(self, pool: _PoolId) -> set[str]:
        before, specs = self._node_of.get(pool), self._slices[pool].values()
        newest = max((spec.pool.generation for spec in specs), default=0)
        current = [spec for spec in specs if spec.pool.generation == newest]
        if current and len(current) < current[0].pool.resource_slice_count and before is not None:
            return set()  # its driver is halfway through replacing the slices
        touched = set() if before is None else {before}
        if before is not None:
            self._now[before].pop(pool, None)
        if not current:
            del self._slices[pool]
            self._node_of.pop(pool, None)
            return touched
        nodes = {spec.node_name for spec in current}
        node = self._node_of[pool] = nodes.pop() if len(nodes) == 1 else ANY_NODE
        stock = {(*pool, each.name): each.basic or each for spec in current for each in spec.devices}
        self._now[node][pool] = stock
        # Devices with new names show that the node was set up anew, as for MIG.
        if not stock.keys() < self._fullest[node].get(pool, {}).keys():
            self._fullest[node][pool] = stock
        return {*touched, node}
