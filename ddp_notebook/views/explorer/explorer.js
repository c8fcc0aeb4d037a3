import { button, element, menu, refill, soft } from "../interactive/dom.js";
import { SharedSelection } from "../interactive/selection.js";
import { Canvas } from "./canvas.js";
import { listing } from "./code.js";
import {
  bucketFacts,
  card,
  compileTable,
  crossingFacts,
  MEANINGS,
  outsideFacts,
  parameterFacts,
  parameterTable,
  rowFacts,
  splitFacts,
} from "./panels.js";
import { Picture } from "./picture.js";
import { preview } from "./preview.js";

const MOST_RESULTS = 12;

/** One model: the overview, and under it whatever is selected. All views share one selection. */
class Explorer {
  constructor(model) {
    this.model = model;
    this.parameters = new Map(model.parameters.map((each) => [each.name, each]));
    this.splits = model.graphs.flatMap((graph) => graph.splits.map((_, part) => ({ graph, part })));
    Object.assign(this, { split: 0, filter: null, older: null, lit: new Set(), raw: false });
    this.tab = this.splits.length ? "Graph" : "Parameters";

    this.picture = new Picture(model, (kind, number) => this.show({ kind, number }));
    this.selection = new SharedSelection(model.layout, (selected) => this.show(selected));
    this.tabs = element("div", { class: "ddpx-bar" });
    this.results = element("div", { class: "ddpx-results" });
    this.facts = element("div", { class: "ddpx-facts", "aria-live": "polite" });
    this.detail = element("div", { class: "ddpx-detail", "aria-live": "polite" });
    this.pane = element("div");
    const search = element("input", {
      type: "search",
      placeholder: "Find a parameter or module",
      "aria-label": "Find a parameter or module",
      size: 26,
      oninput: () => this.search(search.value.trim().toLowerCase()),
      onkeydown: (event) => event.key === "Enter" && this.results.querySelector("button")?.click(),
    });
    const columns = element("div", { class: "ddpx-columns" }, this.pane, this.detail);
    const finder = element("div", { class: "ddpx-bar" }, search, this.markButtons());
    this.root = element(
      "div",
      {},
      element("ul", { class: "ddpx-findings" }, model.findings.map(card)),
      this.picture.root,
      this.facts,
      finder,
      this.results,
      this.tabs,
      columns,
      this.splits.length > 0 && model.predictions.length > 0 && preview(model),
    );
    const sizes = this.splits.map(({ graph, part }) => graph.splits[part].bytes);
    const largest = { kind: "split", number: sizes.indexOf(Math.max(...sizes)) };
    this.show(this.selection.current ?? (sizes.length ? largest : { kind: "outside", number: -1 }));
  }

  /** A button for each mark that some parameters have, which lists them. */
  markButtons() {
    const marks = new Set(this.model.parameters.flatMap((each) => each.marks));
    marks.delete("buffer");
    return [...marks].map((mark) => {
      const has = (each) => each.marks.includes(mark);
      const meaning = MEANINGS[mark] ?? "it has several names";
      const list = () => this.list({ label: `${mark}: ${meaning}`, has });
      const label = `${this.model.parameters.filter(has).length} ${mark}`;
      return button(label, list, { class: "ddpx-mark", title: `List the ${mark} parameters` });
    });
  }

  show({ kind, number }) {
    if (kind === "split") this.showSplit(number, this.tab === "Code" ? "Code" : "Graph");
    else if (kind === "bucket") this.showBucket(number);
    else this.showOutside();
  }

  /** Select a split or a bucket, here and in any timeline of this model. */
  select(kind, number, parameters) {
    this.selected = { kind, number };
    if (kind === "split" || kind === "bucket") this.selection.set(kind, number);
    this.light(parameters, false);
  }

  title(kind, number) {
    const modules = this.model.modules[kind][number];
    return `${kind === "split" ? "Split" : "Bucket"} ${number}${modules ? `: ${modules}` : ""}`;
  }

  /** The graph and the part of it that is shown: the latest forward's, or another compile's. */
  get shown() {
    return this.older ?? this.splits[this.split];
  }

  showSplit(split, tab = this.tab, older = null) {
    Object.assign(this, { split, tab, older, filter: null });
    const finished = this.model.parameters.filter((each) => !older && each.split === split);
    this.select(older ? "older" : "split", split, finished);
    this.draw();
    const { graph, part } = this.shown;
    const title = older ? `Compile ${graph.compile + 1}, part ${part}` : this.title("split", split);
    const code = older ? graph.splits.map((each, n) => each.twin ?? n) : this.model.codeOf;
    const own = code[older ? part : split];
    const sharing = code.flatMap((first, number) => (first === own ? [number] : []));
    refill(this.facts, splitFacts(graph, part, title, sharing, finished));
  }

  showBucket(bucket) {
    const has = (each) => each.bucket === bucket;
    const members = this.model.parameters.filter(has);
    this.split = members.find((each) => each.split !== null)?.split ?? this.split;
    this.older = null;
    this.select("bucket", bucket, members);
    this.list({ label: `in bucket ${bucket}`, has });
    const last = this.model.departures[bucket];
    refill(this.facts, bucketFacts(this.title("bucket", bucket), members, last));
  }

  showOutside() {
    const has = (each) => each.split === null && each.bucket !== null;
    const members = this.model.parameters.filter(has);
    this.select("outside", -1, members);
    this.list(this.splits.length ? { label: "in no graph", has } : null);
    refill(this.facts, outsideFacts(members));
  }

  /** List the parameters that a filter has, or all. */
  list(filter) {
    Object.assign(this, { filter, tab: "Parameters" });
    this.draw();
  }

  showParameter(parameter) {
    const reads = (graph, node) =>
      node.reads.some((input) => graph.inputs[input].name === parameter.name);
    if (!this.showFirst(reads)) this.list({ label: "", has: (each) => each === parameter });
    this.light([parameter]);
    const readers = this.model.graphs.flatMap((g) => g.nodes.filter((node) => reads(g, node)));
    refill(this.detail, parameterFacts(parameter, readers));
  }

  /** Go to the first operation that matches. Returns whether there is one. */
  showFirst(matches) {
    for (const graph of this.model.graphs) {
      const position = graph.nodes.findIndex((node) => matches(graph, node));
      if (position < 0) continue;
      const first = this.splits.findIndex((each) => each.graph === graph);
      this.showSplit(first + graph.nodes[position].split, "Graph");
      this.canvas.reveal(position);
      return true;
    }
    return false;
  }

  showRow(row) {
    const { graph } = this.shown;
    const read = row.crossing
      ? []
      : row.positions.flatMap((position) => graph.nodes[position].reads);
    const parameters = read.map((input) => this.parameters.get(graph.inputs[input].name));
    if (!this.older) this.light(parameters.filter(Boolean));
    refill(this.detail, rowFacts(graph, row));
  }

  /** Mark the splits and buckets that these parameters are in, and perhaps their chips. */
  light(parameters, chips = true) {
    const [splits, buckets] = ["split", "bucket"].map((kind) => parameters.map((p) => p[kind]));
    this.picture.mark(this.selected, splits, buckets);
    this.lit = new Set(chips ? parameters.map((each) => each.name) : []);
    for (const chip of this.pane.querySelectorAll(".ddpx-chip")) {
      chip.classList.toggle("ddpx-chosen", this.lit.has(chip.title));
    }
  }

  chip(name) {
    const { marks, bucket } = this.parameters.get(name);
    const styles = [
      "ddpx-chip",
      bucket === null && "ddpx-odd",
      this.lit.has(name) && "ddpx-chosen",
    ];
    const notes = [bucket !== null && `bucket ${bucket}`, ...marks].filter(Boolean).join(", ");
    const attributes = { class: styles.filter(Boolean).join(" "), title: name };
    return element("span", attributes, `${name.split(".").at(-1)}: ${notes}`);
  }

  draw() {
    const names = this.shown ? ["Graph", "Parameters", "Code"] : ["Parameters"];
    if (this.model.compiles.length > 1) names.push("Compiles");
    const tabs = names.map((tab) => {
      const choose = () => {
        const ofSplit = tab === "Graph" || tab === "Code";
        if (ofSplit) return this.showSplit(this.split, tab, this.older);
        this.tab = tab;
        this.draw();
      };
      return button(tab, choose, { "aria-pressed": tab === this.tab, "data-key": tab });
    });
    let pane;
    let controls = [];
    refill(this.detail, this.tab === "Graph" && crossingFacts(this.shown.graph, this.shown.part));
    if (this.tab === "Graph") {
      const { graph, part } = this.shown;
      this.canvas = new Canvas(
        graph,
        part,
        this.parameters,
        (name) => this.chip(name),
        (row) => this.showRow(row),
      );
      [pane, controls] = [this.canvas.pane, this.canvas.controls()];
    } else if (this.tab === "Code") {
      const { graph, part } = this.shown;
      const { code } = graph.splits[graph.splits[part].twin ?? part];
      const text = this.raw ? element("pre", {}, code) : listing(graph, part, this.parameters);
      pane = element("div", { class: "ddpx-pane", tabindex: 0 }, text);
      const toggle = () => {
        this.raw = !this.raw;
        this.draw();
      };
      controls = [
        button("As torch wrote it", toggle, { "aria-pressed": this.raw, "data-key": "raw" }),
      ];
    } else if (this.tab === "Compiles") {
      pane = compileTable(this.model.compiles);
    } else {
      const listed = this.model.parameters.filter((each) => this.filter?.has(each) ?? true);
      pane = parameterTable(listed, (parameter) => this.showParameter(parameter));
      if (this.filter)
        controls = [soft(this.filter.label), button("Show all", () => this.list(null))];
    }
    this.pane.replaceWith(pane);
    this.pane = pane;
    const menus = this.tab === "Graph" || this.tab === "Code" ? this.drawMenus() : [];
    refill(this.tabs, tabs, menus, element("span", { class: "ddpx-grow" }), controls);
  }

  drawMenus() {
    const { graphs, otherGraphs } = this.model;
    const latest = this.splits[this.split].graph;
    const firstOf = (graph) => this.splits.findIndex((each) => each.graph === graph);
    const versions = [latest, ...otherGraphs.filter((graph) => graph.frame === latest.frame)];
    versions.sort((a, b) => a.compile - b.compile);
    const show = (graph, part) =>
      graph === latest
        ? this.showSplit(firstOf(latest) + part)
        : this.showSplit(this.split, this.tab, { graph, part });
    const { graph, part } = this.shown;
    const offset = graph === latest ? firstOf(latest) : 0;
    const graphNames = graphs.map((_, number) => `${number + 1} of ${graphs.length}`);
    const versionNames = versions.map(
      (each, n) => `${n + 1}${each === latest ? " (latest forward)" : ""}`,
    );
    return [
      menu("Graph", graphNames, graphs.indexOf(latest), (n) => this.showSplit(firstOf(graphs[n]))),
      menu("Compile", versionNames, versions.indexOf(graph), (n) => show(versions[n], 0)),
      menu(
        "Split",
        graph.splits.map((_, n) => offset + n),
        part,
        (n) => show(graph, n),
      ),
    ];
  }

  search(text) {
    // Names are the bare model's. Those from a wrapper's state_dict have more in front.
    const plain = text.replaceAll("_orig_mod.", "").replace(/^(module\.)+/, "");
    const matching = (name) => plain && name.toLowerCase().includes(plain);
    const modules = new Set(
      this.model.graphs.flatMap((graph) => graph.nodes.map((node) => node.module)),
    );
    const found = [
      ...this.model.parameters
        .filter((each) => [each.name, ...each.aliases].some(matching))
        .map((each) => [each.name, () => this.showParameter(each)]),
      ...[...modules]
        .filter(matching)
        .map((name) => [name, () => this.showFirst((_, node) => node.module === name)]),
    ].sort(([a], [b]) => a.length - b.length);
    const links = found
      .slice(0, MOST_RESULTS)
      .map(([name, show]) => button(name, show, { class: "ddpx-link" }));
    const rest = found.length > MOST_RESULTS && soft(`and ${found.length - MOST_RESULTS} more`);
    refill(this.results, links, rest, text && !found.length && soft("Nothing has that name."));
  }
}

/** The explorer, with a menu of ranks if they compiled the model differently. */
export function render({ variants, opened }) {
  const body = element("div");
  const show = (chosen) => {
    const ranks = menu(
      "Rank",
      variants.map((each) => each.ranks),
      chosen,
      show,
    );
    refill(
      body,
      ranks && element("div", { class: "ddpx-bar" }, ranks),
      new Explorer(variants[chosen]).root,
    );
  };
  const summary = element("summary", {}, variants[0].summary);
  const ontoggle = () => body.hasChildNodes() || show(0);
  const details = element("details", { open: opened ? "" : undefined, ontoggle }, summary, body);
  if (opened) show(0);
  return element("div", { class: "ddpx" }, details);
}
