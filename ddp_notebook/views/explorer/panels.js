import { button, count, element, size, soft } from "../interactive/dom.js";
import { crossings } from "./outline.js";

const MOST_LISTED = 12;
const MEANINGS = {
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
    .flatMap(([term, value]) => [element("dt", {}, term), element("dd", {}, value)]);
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

/** "1-3, 7" for [1, 2, 3, 7]. */
function ranges(numbers) {
  const starts = numbers.filter((n) => !numbers.includes(n - 1));
  const ends = numbers.filter((n) => !numbers.includes(n + 1));
  return starts.map((n, i) => (n === ends[i] ? `${n}` : `${n}-${ends[i]}`)).join(", ");
}

/** `sharing` has the numbers of the splits that run this one's compiled code, with its own. */
export function splitFacts(graph, split, title, sharing) {
  const { arriving, leaving } = crossings(graph.nodes, split);
  const values = (positions) =>
    lines(positions.map((p) => `${graph.nodes[p].name}: ${graph.nodes[p].value}`));
  const { bytes, extended, obstacle } = graph.splits[split];
  const purpose = obstacle ? `where no cut is legal: ${obstacle}` : "to get an output";
  const ops = graph.nodes.filter((node) => node.split === split).length;
  const last = graph.nodes.at(-1)?.split === split;
  const { reason, source, library } = (last && graph.endsAt) || {};
  const whose = library ? `a graph break in ${library}` : "your graph break";
  return facts(title, [
    ["Holds", `${count(ops, "operation")}, ${size(bytes)} of parameters`],
    ["Why it is cut here", whyCut(graph, split)],
    ["Extended", extended && `by ${count(extended, "operation")} past the cap, ${purpose}`],
    ["Shares its code", sharing.length > 1 && `Splits ${ranges(sharing)} were compiled once.`],
    ["Takes across the cut", values(arriving)],
    ["Hands on", values(leaving)],
    ["Ends at", last && (reason ? `${whose}: ${reason}. ${source}` : "the end of the graph")],
    ["Recompiled because", graph.recompileReason],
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

export function bucketFacts(number, members) {
  const splits = [...new Set(members.map((each) => each.split))].filter((split) => split !== null);
  const last = Math.min(...splits);
  const others = splits.filter((split) => split !== last).join(", ");
  const bytes = members.reduce((sum, each) => sum + each.bytes, 0);
  return facts(`Bucket ${number}`, [
    ["Holds", `${count(members.length, "gradient")}, ${size(bytes)}`],
    ["Can be sent", splits.length && `when the backward of split ${last} has ended`],
    ["Waiting until then", others && `gradients from split ${others}`],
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
      ["Last value", node.value],
    ]);
  }
  const read = [...node.args.map((arg) => nodes[arg]), ...node.reads.map((input) => inputs[input])];
  return facts(node.name, [
    ["Operation", node.op],
    ["Module", node.module],
    ["Value", node.value],
    ["Source", node.source && element("code", {}, node.source)],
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

export function parameterTable(parameters, choose) {
  const rows = parameters.map((each) =>
    row("td", [
      button(each.name, () => choose(each), { class: "ddpx-link" }),
      element("code", {}, each.value),
      size(each.bytes),
      each.split ?? "-",
      each.bucket ?? "-",
      each.marks.join(", "),
    ]),
  );
  const heading = row("th", ["name", "value", "size", "split", "bucket", "marks"]);
  return element("div", { class: "ddpx-pane" }, element("table", {}, heading, rows));
}
