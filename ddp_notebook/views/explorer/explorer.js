import { button, element, menu, refill, soft } from "../interactive/dom.js";
import { Zoomable } from "../interactive/zoom.js";
import { Canvas } from "./canvas.js";
import {
  bucketFacts,
  compileTable,
  parameterFacts,
  parameterTable,
  rowFacts,
  splitFacts,
} from "./panels.js";
import { preview } from "./preview.js";

const MOST_RESULTS = 12;

/** One model: the overview, and under it whatever is selected. All views share one selection. */
class Explorer {
  constructor(model) {
    this.model = model;
    this.parameters = new Map(model.parameters.map((each) => [each.name, each]));
    this.splits = model.graphs.flatMap((graph) => graph.splits.map((_, part) => ({ graph, part })));
    Object.assign(this, { split: 0, bucket: null, older: null, lit: new Set() });
    this.tab = this.splits.length ? "Graph" : "Parameters";

    const overview = new Zoomable(model.picture);
    this.picture = overview.pane;
    for (const box of this.picture.querySelectorAll(".ddpx-box")) this.activate(box);
    this.menus = element("span", { class: "ddpx-bar ddpx-grow" });
    this.tabs = element("div", { class: "ddpx-bar" });
    this.results = element("div", { class: "ddpx-results" });
    this.facts = element("div", { class: "ddpx-facts", "aria-live": "polite" });
    this.pane = element("div");
    const search = element("input", {
      type: "search",
      placeholder: "Find a parameter or module",
      "aria-label": "Find a parameter or module",
      size: 26,
      oninput: () => this.search(search.value.trim().toLowerCase()),
      onkeydown: (event) => event.key === "Enter" && this.results.querySelector("button")?.click(),
    });
    const findings = model.findings.map((each) =>
      element("li", {}, element("b", {}, each.code), ` ${each.message}`),
    );
    const columns = element("div", { class: "ddpx-columns" }, this.pane, this.facts);
    const heading = element("div", { class: "ddpx-bar" }, this.menus, search);
    this.root = element(
      "div",
      {},
      this.picture,
      element("p", { class: "ddpx-key" }, model.key, overview.controls()),
      element("ul", { class: "ddpx-findings" }, findings),
      this.splits.length > 0 && model.predictions.length > 0 && preview(model),
      element("div", { class: "ddpx-section" }, heading, this.results, this.tabs, columns),
    );
    const sizes = this.splits.map(({ graph, part }) => graph.splits[part].bytes);
    this.showSplit(Math.max(0, sizes.indexOf(Math.max(...sizes))));
  }

  activate(box) {
    const number = Number(box.dataset.number);
    const show = () => {
      if (box.dataset.kind === "split")
        this.showSplit(number, this.tab === "Code" ? "Code" : "Graph");
      else this.showBucket(box.dataset.kind === "bucket" ? number : null);
    };
    box.setAttribute("role", "button");
    box.setAttribute("tabindex", 0);
    box.addEventListener("click", show);
    box.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      show();
    });
  }

  /** The graph and the part of it that is shown: the latest forward's, or another compile's. */
  get shown() {
    return this.older ?? this.splits[this.split];
  }

  showSplit(split, tab = this.tab, older = null) {
    Object.assign(this, { split, tab, older, bucket: null });
    this.light([], older ? [] : [split]);
    this.draw();
    const title = older
      ? `Compile ${older.graph.compile + 1}, part ${older.part}`
      : `Split ${split}`;
    const code = older ? older.graph.splits.map((each, n) => each.twin ?? n) : this.model.codeOf;
    const own = code[older ? older.part : split];
    const sharing = code.flatMap((first, number) => (first === own ? [number] : []));
    refill(this.facts, this.shown && splitFacts(this.shown.graph, this.shown.part, title, sharing));
  }

  showBucket(bucket) {
    const members = this.model.parameters.filter(
      (each) => bucket !== null && each.bucket === bucket,
    );
    const split = members.find((each) => each.split !== null)?.split ?? this.split;
    Object.assign(this, { split, bucket, tab: "Parameters", older: null });
    this.light(members, [], bucket);
    this.draw();
    refill(this.facts, bucket !== null && bucketFacts(bucket, members));
  }

  showParameter(parameter) {
    const reads = (graph, node) =>
      node.reads.some((input) => graph.inputs[input].name === parameter.name);
    if (!this.showFirst(reads)) this.showBucket(null);
    this.light([parameter]);
    const readers = this.model.graphs.flatMap((g) => g.nodes.filter((node) => reads(g, node)));
    refill(this.facts, parameterFacts(parameter, readers));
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
    if (!this.older) this.light(parameters.filter(Boolean), [this.split]);
    refill(this.facts, rowFacts(graph, row));
  }

  /** Mark these parameters in every view, with the splits and buckets that they are in. */
  light(parameters, alsoSplits = [], alsoBucket = null) {
    const splits = new Set([...alsoSplits, ...parameters.map((each) => each.split)]);
    const buckets = new Set([alsoBucket, ...parameters.map((each) => each.bucket)]);
    this.lit = new Set(parameters.map((each) => each.name));
    for (const box of this.picture.querySelectorAll(".ddpx-box")) {
      const chosen = (box.dataset.kind === "bucket" ? buckets : splits).has(
        Number(box.dataset.number),
      );
      box.classList.toggle("ddpx-chosen", chosen);
      box.setAttribute("aria-pressed", chosen);
    }
    for (const ribbon of this.picture.querySelectorAll(".ddpx-ribbon")) {
      const carried = !parameters.length || buckets.has(Number(ribbon.dataset.bucket));
      ribbon.classList.toggle("ddpx-chosen", carried && splits.has(Number(ribbon.dataset.split)));
    }
    const links = [
      ...[...splits].map((n) => `split ${n}`),
      ...[...buckets].map((n) => `bucket ${n}`),
    ];
    const detail = { model: this.model.name, links }; // for a timeline in the same page
    document.dispatchEvent(new CustomEvent("ddpn-select", { detail }));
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
        this.tab = tab;
        this.draw();
      };
      return button(tab, choose, { "aria-pressed": tab === this.tab, "data-key": tab });
    });
    let pane;
    let controls = [];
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
      pane = element("div", { class: "ddpx-pane", tabindex: 0 }, element("pre", {}, code));
    } else if (this.tab === "Compiles") {
      pane = compileTable(this.model.compiles);
    } else {
      const listed = this.model.parameters.filter(
        (each) => this.bucket === null || each.bucket === this.bucket,
      );
      pane = parameterTable(listed, (parameter) => this.showParameter(parameter));
      if (this.bucket !== null)
        controls = [
          soft(`in bucket ${this.bucket}`),
          button("Show all", () => this.showBucket(null)),
        ];
    }
    this.pane.replaceWith(pane);
    this.pane = pane;
    refill(this.tabs, tabs, element("span", { class: "ddpx-grow" }), controls);
    refill(this.menus, this.shown ? this.drawMenus() : []);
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
      element("b", {}, "Look inside"),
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
