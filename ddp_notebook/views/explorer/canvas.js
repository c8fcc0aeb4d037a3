import { button, count, element, size, soft } from "../interactive/dom.js";
import { crossings, grouped, groupsIn, openedAtFirst, positionsIn, visible } from "./outline.js";

const ROW = 26;
const GUTTER = 76;
const CHUNK = 100;
const INDENT = 16;

/**
 * One split's graph, top to bottom in the order it runs, with its edges in the left margin.
 * `chip(name)` draws a parameter, and `choose(item)` hears of the selected operation or group.
 */
export class Canvas {
  constructor(graph, split, parameters, chip, choose) {
    Object.assign(this, { graph, parameters, chip, choose, scale: 1, current: null });
    const own = positionsIn(graph.nodes, split);
    const { arriving, leaving } = crossings(graph.nodes, split);
    const read = new Set(own.flatMap((position) => graph.nodes[position].reads));
    const data = [...read].filter((input) => !parameters.has(graph.inputs[input].name));
    const crossing = (label, key, fields) => ({ crossing: label, key, depth: 0, ...fields });
    this.head = [
      ...data.map((input) => crossing("input", `input ${input}`, { input })),
      ...arriving.map((from) => crossing("across the cut", `in ${from}`, { positions: [from] })),
    ];
    this.foot = leaving.map((from) =>
      crossing(graph.nodes[from].output ? "output" : "to a later split", `out ${from}`, { from }),
    );
    this.tree = grouped(graph.nodes, own);
    this.opened = openedAtFirst(this.tree);

    this.sheet = element("div", { class: "ddpx-canvas", role: "tree", "aria-label": "Operations" });
    this.pane = element("div", { class: "ddpx-pane" }, this.sheet);
    this.listen();
    this.draw();
  }

  controls() {
    const openAll = (groups) => () => {
      this.opened = new Set(groups.map((group) => group.key));
      this.draw();
    };
    return [
      button("Expand all", openAll(groupsIn(this.tree))),
      button("Collapse all", openAll([])),
      button("−", () => this.zoom(0.8), { "aria-label": "Zoom out" }),
      button("+", () => this.zoom(1.25), { "aria-label": "Zoom in" }),
    ];
  }

  zoom(factor) {
    const before = this.scale;
    const top = this.pane.scrollTop;
    this.scale = Math.min(2.5, Math.max(0.25, before * factor));
    this.sheet.style.zoom = this.scale;
    this.pane.scrollTop = (top * this.scale) / before;
  }

  /** Open the groups round an operation, and select it. */
  reveal(position) {
    for (const group of groupsIn(this.tree)) {
      if (group.positions.includes(position)) this.opened.add(group.key);
    }
    this.draw();
    this.select(this.rowOf.get(position));
  }

  draw() {
    this.rows = [...this.head, ...visible(this.tree, this.opened), ...this.foot];
    this.rowOf = new Map();
    this.rows.forEach((row, number) => {
      for (const position of row.open ? [] : (row.positions ?? []))
        this.rowOf.set(position, number);
    });
    this.edges = this.findEdges();
    this.lit = element("path", { class: "ddpx-lit" });
    const dots = this.rows.map((row, n) => (row.open ? "" : `M${GUTTER - 12} ${middle(n)}h0`));
    this.elements = this.rows.map((row, number) => this.drawRow(row, number));
    const lines = element(
      "svg",
      { class: "ddpx-edges", width: GUTTER, "aria-hidden": "true" },
      element("path", { d: this.edges.map(curve).join("") }),
      this.lit,
      element("path", { class: "ddpx-dots", d: dots.join("") }),
    );
    // The browser lays out only the chunks that are in view.
    const chunks = Array.from({ length: Math.ceil(this.rows.length / CHUNK) }, (_, number) => {
      const rows = this.elements.slice(number * CHUNK, (number + 1) * CHUNK);
      const lazy = number ? "content-visibility:auto;" : "";
      return element("div", { style: `${lazy}height:${rows.length * ROW}px` }, rows);
    });
    this.sheet.replaceChildren(lines, ...chunks);
    const kept = this.rows.findIndex((row) => row.key === this.current);
    this.elements[Math.max(0, kept)]?.setAttribute("tabindex", 0);
    if (kept >= 0) this.mark(kept);
  }

  findEdges() {
    const inputRows = new Map(this.head.map((row, number) => [row.input, number]));
    return this.rows.flatMap((row, to) => {
      if (row.from !== undefined) return [[this.rowOf.get(row.from), to]];
      if (row.open || row.crossing) return [];
      const sources = row.positions.flatMap((position) => {
        const { args, reads } = this.graph.nodes[position];
        return [...args.map((arg) => this.rowOf.get(arg)), ...reads.map((i) => inputRows.get(i))];
      });
      return [...new Set(sources)].filter((from) => from < to).map((from) => [from, to]);
    });
  }

  drawRow(row, number) {
    const { nodes, inputs } = this.graph;
    const node =
      row.input === undefined ? nodes[row.from ?? row.positions.at(-1)] : inputs[row.input];
    const read = row.crossing ? [] : row.positions.flatMap((position) => nodes[position].reads);
    const names = [...new Set(read)]
      .map((i) => inputs[i].name)
      .filter((n) => this.parameters.has(n));
    const name = (text) => element("span", { class: "ddpx-name" }, text);
    const value = element("code", {}, node.value);
    let content = [
      name(node.op),
      soft(relative(node.module, row.within)),
      value,
      ...names.map(this.chip),
    ];
    if (row.crossing) content = [name(node.name), soft(row.crossing), value];
    if (row.children) {
      const bytes = names.reduce((sum, each) => sum + this.parameters.get(each).bytes, 0);
      const summary = [row.like, count(row.positions.length, "op"), bytes && size(bytes)];
      const roles = new Set(names.map((each) => this.parameters.get(each).role));
      const unreduced = ["frozen", "ignored"].filter((role) => roles.has(role) && !row.open);
      content = [
        name(`${row.open ? "▾" : "▸"} ${row.path}`),
        soft(summary.filter(Boolean).join(", ")),
        !row.open && value,
        ...unreduced.map((role) => element("span", { class: "ddpx-chip ddpx-odd" }, `has ${role}`)),
      ];
    }
    const attributes = {
      class: row.crossing ? "ddpx-row ddpx-crossing" : "ddpx-row",
      role: "treeitem",
      tabindex: -1,
      "aria-level": row.depth + 1,
      "aria-expanded": row.children && Boolean(row.open),
      "data-row": number,
      style: `padding-left:${GUTTER + INDENT * row.depth}px`,
    };
    return element("div", attributes, content);
  }

  mark(number) {
    for (const other of this.sheet.querySelectorAll('[tabindex="0"]')) {
      other.removeAttribute("aria-selected");
      other.tabIndex = -1;
    }
    this.elements[number].setAttribute("aria-selected", true);
    this.elements[number].tabIndex = 0;
    this.lit.setAttribute(
      "d",
      this.edges
        .filter((edge) => edge.includes(number))
        .map(curve)
        .join(""),
    );
  }

  select(number, focus = false) {
    if (!this.rows[number]) return;
    this.current = this.rows[number].key;
    this.mark(number);
    const top = number * ROW * this.scale;
    const { scrollTop, clientHeight } = this.pane;
    if (top < scrollTop || top + ROW > scrollTop + clientHeight)
      this.pane.scrollTop = top - clientHeight / 2;
    if (focus) this.elements[number].focus({ preventScroll: true });
    this.choose(this.rows[number]);
  }

  toggle(number, open = !this.rows[number].open) {
    if (this.rows[number].children) {
      this.opened[open ? "add" : "delete"](this.rows[number].key);
      this.draw();
    }
    this.select(number, true);
  }

  listen() {
    const rowAt = (event) => Number(event.target.closest("[data-row]")?.dataset.row);
    let dragged = 0;
    this.sheet.addEventListener("pointerdown", () => {
      dragged = 0;
    });
    this.sheet.addEventListener("pointermove", (event) => {
      if (event.buttons !== 1 || event.pointerType !== "mouse") return;
      dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
      this.pane.scrollBy(-event.movementX, -event.movementY);
    });
    this.sheet.addEventListener("click", (event) => {
      if (dragged < 5 && rowAt(event) >= 0) this.toggle(rowAt(event));
    });
    this.pane.addEventListener("wheel", (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      this.zoom(event.deltaY < 0 ? 1.1 : 1 / 1.1);
    });
    this.sheet.addEventListener("keydown", (event) => {
      const number = rowAt(event);
      const action = {
        ArrowDown: () => this.select(number + 1, true),
        ArrowUp: () => this.select(number - 1, true),
        Home: () => this.select(0, true),
        End: () => this.select(this.rows.length - 1, true),
        ArrowRight: () => this.toggle(number, true),
        ArrowLeft: () => this.toggle(number, false),
        Enter: () => this.toggle(number),
        "+": () => this.zoom(1.25),
        "-": () => this.zoom(0.8),
      }[event.key];
      if (action) {
        event.preventDefault();
        action();
      }
    });
  }
}

function middle(row) {
  return row * ROW + ROW / 2;
}

/** Neighbours are joined straight. Longer edges bow out, the longest furthest. */
function curve([from, to]) {
  const x = GUTTER - 12;
  if (to === from + 1) return `M${x} ${middle(from)}V${middle(to)}`;
  const bow = Math.max(-16, x - 16 * Math.log2(to - from));
  return `M${x} ${middle(from)}C${bow} ${middle(from)} ${bow} ${middle(to)} ${x} ${middle(to)}`;
}

function relative(module, within) {
  return within && module.startsWith(within) ? module.slice(within.length + 1) : module;
}
