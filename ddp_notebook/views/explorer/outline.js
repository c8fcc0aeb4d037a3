import { count } from "../interactive/dom.js";

const FITS_ROWS = 24;
const FEWEST_REPEATS = 3; // after the first, which stays in view
const LONGEST_PERIOD = 8;

/** "1-3, 7" for [1, 2, 3, 7]. */
export function ranges(numbers) {
  const all = new Set(numbers.filter((n) => n !== null));
  const sorted = [...all].sort((a, b) => a - b);
  const ends = sorted.filter((n) => !all.has(n + 1));
  const starts = sorted.filter((n) => !all.has(n - 1));
  return starts.map((n, i) => (n === ends[i] ? `${n}` : `${n}-${ends[i]}`)).join(", ");
}

export function positionsIn(nodes, split) {
  return [...nodes.keys()].filter((position) => nodes[position].split === split);
}

/** ["layers.0", "layers.0.attn"]: a module and those round it. An index goes with its list. */
function ancestry(module) {
  const steps = module.match(/[^.]+(\.\d+(?=\.|$))?/g) ?? [];
  return steps.map((_, depth) => steps.slice(0, depth + 1).join("."));
}

/** The operations at these positions as a tree. A group is a run of them in one module. */
export function grouped(nodes, positions, depth = 0) {
  const runs = [];
  for (const position of positions) {
    nodes[position].ancestry ??= ancestry(nodes[position].module);
    const path = nodes[position].ancestry[depth];
    if (path && runs.at(-1)?.path === path) runs.at(-1).positions.push(position);
    else runs.push({ path, positions: [position] });
  }
  const items = runs.map(({ path, positions: own }) => {
    if (own.length === 1) return { key: `op ${own[0]}`, positions: own };
    const children = grouped(nodes, own, depth + 1);
    if (children.length === 1) return children[0];
    return { key: `${path} ${own[0]}`, path, positions: own, children };
  });
  return folded(nodes, items);
}

/** Whether the `length` operations from `other` are those from `first` again, joined alike. */
function repeats(nodes, first, other, length) {
  const inside = (start, i) => nodes[start + i].args.filter((arg) => arg >= start);
  const joins = (start, i) => `${inside(start, i).map((arg) => arg - start)}`;
  for (let i = 0; i < length; i++) {
    if (nodes[first + i].like !== nodes[other + i].like) return false;
    if (joins(first, i) !== joins(other, i)) return false;
  }
  return true;
}

/** How many more times the `period` items from `start` follow themselves. */
function timesAgain(nodes, items, start, period) {
  const first = (n) => items[start + n * period].positions[0];
  const length = (n) => items[start + (n + 1) * period - 1].positions.at(-1) + 1 - first(n);
  const again = (n) =>
    start + (n + 1) * period <= items.length &&
    length(n) === length(0) &&
    repeats(nodes, first(0), first(n), length(0));
  let times = 0;
  while (again(times + 1)) times++;
  return times;
}

/** The items, with a block's repeats as one group, whose `like` says what they repeat. */
function folded(nodes, items) {
  const name = (own) => {
    const ends = [own[0], own.at(-1)].map((item) => {
      const { module, name } = nodes[item.positions[0]];
      return item.path ?? (module || name);
    });
    return [...new Set(ends)].join(" … ");
  };
  const found = [];
  const periods = Array.from({ length: LONGEST_PERIOD }, (_, n) => n + 1);
  for (let start = 0; start < items.length; ) {
    const period = periods.find((p) => timesAgain(nodes, items, start, p) >= FEWEST_REPEATS);
    if (!period) {
      found.push(items[start++]);
      continue;
    }
    const times = timesAgain(nodes, items, start, period);
    const block = items.slice(start, start + period);
    const children = items.slice(start + period, start + period * (times + 1));
    const positions = children.flatMap((item) => item.positions);
    const like = `${count(times, "repeat")} of ${name(block)}`;
    const key = `repeats ${positions[0]} ${positions.length}`;
    found.push(...block, { key, path: name(children), positions, children, like });
    start += period * (times + 1);
  }
  return found;
}

export function groupsIn(items) {
  return items.flatMap((item) => (item.children ? [item, ...groupsIn(item.children)] : []));
}

/** The keys of the groups to open at first: level by level, while the rows still fit. */
export function openedAtFirst(items) {
  const opened = new Set();
  const opens = (item) => item.children && !item.like;
  let rows = items.length;
  for (let level = items; level.some(opens); ) {
    const groups = level.filter(opens);
    level = groups.flatMap((group) => group.children);
    rows += level.length;
    if (rows > FITS_ROWS && (opened.size || items.length > 1)) break;
    for (const group of groups) opened.add(group.key);
  }
  return opened;
}

export function visible(items, opened, depth = 0, within = "") {
  return items.flatMap((item) => {
    const open = item.children && opened.has(item.key);
    const row = { ...item, depth, open, within };
    const inner = item.like ? within : item.path;
    return open ? [row, ...visible(item.children, opened, depth + 1, inner)] : [row];
  });
}

/** The values that a split takes from earlier splits, and those it hands on. */
export function crossings(nodes, split) {
  const arriving = new Set();
  const leaving = new Set();
  nodes.forEach((node, position) => {
    for (const arg of node.args) {
      if (node.split === split && nodes[arg].split !== split) arriving.add(arg);
      if (node.split !== split && nodes[arg].split === split) leaving.add(arg);
    }
    if (node.split === split && node.output) leaving.add(position);
  });
  return { arriving: [...arriving], leaving: [...leaving] };
}
