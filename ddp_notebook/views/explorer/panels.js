import { button, count, element, size, soft } from "../interactive/dom.js";
import { crossings, ranges } from "./outline.js";

const MOST_LISTED = 12;
const FITS_PARAMETERS = 24;
export const MEANINGS = {
  ignored: "DDP was told to ignore it, so it is in no bucket",
  frozen: "it needs no gradient, so it is in no bucket",
  "frozen since wrapping": "DDP still waits for its gradient, until you wrap the model again",
  "unfrozen since wrapping": "DDP does not average its gradient, until you wrap the model again",
  buffer: "it has no gradient, so it is in no bucket",
  unused: "the latest forward did not read it",
  "in no graph": "it ran eagerly, or not at all",
};

function facts(title, entries) {
  const rows = entries
    .filter(([, value]) => value && value.length !== 0)
    .map(([term, value]) => element("div", {}, element("dt", {}, term), element("dd", {}, value)));
  return [element("b", {}, title), element("dl", {}, rows)];
}

function lines(texts) {
  const shown = texts
    .slice(0, MOST_LISTED)
    .map((text) => element("div", {}, element("code", {}, text)));
  return texts.length > MOST_LISTED
    ? [...shown, soft(`and ${texts.length - MOST_LISTED} more`)]
    : shown;
}

function total(parameters) {
  return size(parameters.reduce((sum, each) => sum + each.bytes, 0));
}

function numbered(noun, numbers) {
  const text = ranges(numbers);
  return text && `${noun}${/\D/.test(text) ? "s" : ""} ${text}`;
}

/**
 * `sharing` has the numbers of the splits that run this one's compiled code, with its own.
 * `finished` has the parameters that it is the first to read.
 */
export function splitFacts(graph, split, title, sharing, finished) {
  const { bytes, ops, extended, obstacle } = graph.splits[split];
  const purpose = obstacle ? `where no cut is legal: ${obstacle}` : "to get an output";
  const { reason, source, library } = (graph.nodes.at(-1)?.split === split && graph.endsAt) || {};
  const whose = library ? `a graph break in ${library}` : "your graph break";
  const unreduced = ["frozen", "ignored"].flatMap((role) => {
    const own = finished.filter((each) => each.role === role);
    return own.length ? [`${own.length} ${role}, ${total(own)}`] : [];
  });
  const buckets = finished.map((each) => each.bucket);
  return facts(title, [
    ["Holds", `${count(ops, "operation")}, ${size(bytes)} of parameters`],
    ["Its gradients go to", numbered("bucket", buckets)],
    ["In no bucket", unreduced.join("; ")],
    ["Why it is cut here", whyCut(graph, split)],
    ["Extended", extended && `by ${count(extended, "operation")} past the cap, ${purpose}`],
    ["Shares its code", sharing.length > 1 && `Splits ${ranges(sharing)} were compiled once.`],
    ["Ends at", reason && `${whose}: ${reason}. ${source}`],
    ["Recompiled because", graph.recompileReason],
  ]);
}

export function crossingFacts(graph, split) {
  const { arriving, leaving } = crossings(graph.nodes, split);
  const values = (positions) =>
    lines(positions.map((p) => `${graph.nodes[p].name}: ${graph.nodes[p].value}`));
  return facts("Click an operation for its line of code", [
    ["Takes across the cut", values(arriving)],
    ["Hands on", values(leaving)],
  ]);
}

/** Why a split begins where it does. DDPOptimizer fills splits from the end of the graph. */
function whyCut(graph, split) {
  const { bytes, cap, filled_by, filled_to, why, obstacle } = graph.splits[split];
  if (!cap) return "DDPOptimizer did not run, so the graph is whole.";
  if (why === "repeat") {
    return "The model repeats a block, and each repeat is cut alike so that they can share code.";
  }
  if (!filled_by) {
    const what = graph.splits.length > 1 ? "what was left at the graph's start" : "the whole graph";
    return `It is ${what}: ${size(bytes)}, under the ${size(cap)} cap.`;
  }
  const start = obstacle
    ? ` No cut is legal there: ${obstacle}.`
    : " No parameter before it was left to cut off.";
  const first = why === "start" ? start : "";
  const reach = filled_to > cap ? "past" : "which is";
  const effect = ` took it to ${size(filled_to)}, ${reach} the ${size(cap)} cap.${first}`;
  return ["Filled from the end; ", element("code", {}, filled_by), effect];
}

/** `last` is the split whose backward must end before the bucket is sent. */
export function bucketFacts(title, members, last) {
  const splits = members.map((each) => each.split);
  const early = members.filter((each) => each.split !== null && each.split !== last);
  const behind = splits.includes(last) ? "" : ", since an earlier bucket needs that";
  const waiting = early.map((each) => each.split);
  return facts(title, [
    ["Holds", `${count(members.length, "gradient")}, ${total(members)}`],
    ["Can be sent", last !== null && `when the backward of split ${last} has ended${behind}`],
    ["Waiting until then", early.length && `${total(early)} from ${numbered("split", waiting)}`],
  ]);
}

export function outsideFacts(members) {
  return facts("In no graph", [
    ["Holds", `${count(members.length, "gradient")}, ${total(members)}`],
  ]);
}

export function parameterFacts(parameter, readers) {
  const meaning = (mark) => MEANINGS[mark] ?? `the same tensor as ${parameter.aliases.join(", ")}`;
  return facts(parameter.name, [
    ["Value", `${parameter.value}, ${size(parameter.bytes)}`],
    ["First read in", parameter.split !== null && `split ${parameter.split}`],
    ["Source", lines([...new Set(readers.map((node) => node.source))].filter(Boolean))],
    ["Reduced in", parameter.bucket !== null && `bucket ${parameter.bucket}`],
    ...parameter.marks.map((mark) => [mark, meaning(mark)]),
  ]);
}

export function rowFacts(graph, row) {
  const { nodes, inputs } = graph;
  if (row.input !== undefined)
    return facts(inputs[row.input].name, [["Value", inputs[row.input].value]]);
  const node = nodes[row.from ?? row.positions.at(-1)];
  if (row.children) {
    return facts(row.path, [
      ["Holds", count(row.positions.length, "operation")],
      ["Is", row.like],
      ["Last value", node.value],
    ]);
  }
  const read = [...node.args.map((arg) => nodes[arg]), ...node.reads.map((input) => inputs[input])];
  return facts(node.name, [
    ["Operation", node.op],
    ["Module", node.module],
    ["Value", node.value],
    ["Source", node.source && element("code", {}, node.source)],
    ["Called from", node.caller && element("code", {}, node.caller)],
    ["Reads", lines(read.map((each) => `${each.name}: ${each.value}`))],
  ]);
}

function row(tag, cells) {
  return element(
    "tr",
    {},
    cells.map((cell) => element(tag, {}, cell)),
  );
}

export function compileTable([, ...compiles]) {
  const heading = ["step", "seconds", "reason and line"];
  const rows = compiles.map(([step, seconds, reason, line]) =>
    row("td", [step, seconds, [reason, element("div", {}, element("code", {}, line))]]),
  );
  return element("div", { class: "ddpx-pane" }, element("table", {}, row("th", heading), rows));
}

/** Parameters that differ only in their block's index, or else each by itself. */
function families(parameters) {
  const found = new Map();
  for (const each of parameters) {
    const [, head, index, tail] = each.name.match(/^((?:.*?\.)??)(\d+)(\..*|)$/) ?? [];
    const folds = index !== undefined && parameters.length > FITS_PARAMETERS;
    const key = folds ? JSON.stringify([head, tail, each.value, each.marks]) : each.name;
    if (!found.has(key)) found.set(key, { head, tail, indices: [], members: [] });
    found.get(key).indices.push(Number(index));
    found.get(key).members.push(each);
  }
  return [...found.values()];
}

export function parameterTable(parameters, choose) {
  const cells = (name, action, members) =>
    row("td", [
      button(name, action, { class: "ddpx-link" }),
      members[0].marks.map((mark) => element("span", { class: "ddpx-chip ddpx-odd" }, mark)),
      element("code", {}, members[0].value),
      `${members.length > 1 ? `${members.length} × ` : ""}${size(members[0].bytes)}`,
      ranges(members.map((each) => each.split)) || "-",
      ranges(members.map((each) => each.bucket)) || "-",
    ]);
  const single = (each) => cells(each.name, () => choose(each), [each]);
  const rows = families(parameters).flatMap(({ head, tail, indices, members }) => {
    if (members.length === 1) return members.map(single);
    const unfold = () => folded.replaceWith(...members.map(single));
    const folded = cells(`▸ ${head}[${ranges(indices)}]${tail}`, unfold, members);
    return [folded];
  });
  const heading = row("th", ["name", "", "value", "size", "split", "bucket"]);
  return element("div", { class: "ddpx-pane" }, element("table", {}, heading, rows));
}

/** A finding: its title, its cause and fix, and any line to run. */
export function card({ code, title, notes }) {
  const parts = notes.flatMap(([pieces, line]) => [
    element(
      "p",
      {},
      pieces.map((piece, n) => (n % 2 ? element("code", {}, piece) : piece)),
    ),
    line && element("code", {}, line),
  ]);
  return element("li", {}, element("b", {}, title), " ", soft(code), parts);
}
