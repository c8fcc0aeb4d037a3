/**
 * Where DDPOptimizer would cut a graph under wrap() at another cap: each split's bytes and
 * operations, in the order they would run. `reduced` names the parameters that DDP reduces.
 */
export function predict(graph, reduced, capBytes) {
  const { nodes, inputs } = graph;
  const lastReader = nodes.map((node) => (node.output ? nodes.length : -1));
  nodes.forEach((node, position) => {
    for (const arg of node.args) lastReader[arg] = Math.max(lastReader[arg], position);
  });

  const splits = [{ bytes: 0, ops: 0 }];
  const homes = [];
  let end = nodes.length;
  let hasOutput = false;
  for (let position = nodes.length - 1; position >= 0; position--) {
    // A full split stays open until something outside it reads one of its values.
    if (splits.at(-1).bytes >= Math.max(1, capBytes) && hasOutput) {
      splits.push({ bytes: 0, ops: 0 });
      end = position + 1;
      hasOutput = false;
    }
    const split = splits.at(-1);
    for (const input of nodes[position].counted) {
      if (reduced.has(inputs[input].name)) split.bytes += inputs[input].bytes;
    }
    split.ops += 1;
    homes[position] = split;
    hasOutput ||= lastReader[position] >= end;
  }
  if (splits.length > 1 && splits.at(-1).bytes === 0) {
    const preamble = splits.pop();
    splits.at(-1).ops += preamble.ops;
    homes.fill(splits.at(-1), 0, preamble.ops);
  }
  return inRunningOrder(nodes, homes);
}

/** Whether a new wrapper would reduce this parameter, which may have been frozen since. */
export function wouldBeReduced({ role, since }) {
  return since ? since === "unfrozen" : role === "reduced";
}

/** As torch.fx orders them: of the splits whose inputs are ready, the one that became so last. */
function inRunningOrder(nodes, homes) {
  const splits = [...new Set(homes)];
  const awaits = new Map(splits.map((split) => [split, new Set()]));
  const feeds = new Map(splits.map((split) => [split, new Set()]));
  nodes.forEach((node, position) => {
    for (const arg of node.args.filter((each) => homes[each] !== homes[position])) {
      awaits.get(homes[position]).add(homes[arg]);
      feeds.get(homes[arg]).add(homes[position]);
    }
  });
  const ready = splits.filter((split) => !awaits.get(split).size);
  const order = [];
  while (ready.length) {
    order.push(ready.pop());
    for (const next of feeds.get(order.at(-1))) {
      awaits.get(next).delete(order.at(-1));
      if (!awaits.get(next).size) ready.push(next);
    }
  }
  return order;
}
