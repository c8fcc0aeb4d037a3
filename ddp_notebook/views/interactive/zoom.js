import { button, element } from "./dom.js";

const CHARACTER_PIXELS = 6.6;
const LINE_PIXELS = 14;
const MOST_ZOOM = 256;
const SVG = "http://www.w3.org/2000/svg";

/**
 * A chart from `drawing/svg.py` that fits its pane, and can be stretched sideways. Text keeps its
 * size, and boxes show the longest labels that they have room for.
 */
export class Zoomable {
  constructor(markup) {
    this.pane = element("div", { class: "ddpn-zoomable" });
    this.pane.innerHTML = markup; // our own markup, escaped where it was made
    this.svg = this.pane.firstElementChild;
    const { width, height } = this.svg.viewBox.baseVal;
    Object.assign(this, { width, left: Number(this.svg.dataset.left), zoom: 1 });
    this.svg.removeAttribute("viewBox");
    this.svg.setAttribute("height", height);
    const shapes = this.svg.querySelectorAll(":scope > [x], :scope > [points], g > rect, circle");
    this.shapes = [...shapes].map((shape) => [shape, shape.cloneNode()]);
    new ResizeObserver(() => requestAnimationFrame(() => this.draw())).observe(this.pane);
    this.pane.addEventListener("scroll", () => this.pin());
    this.pane.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  controls() {
    const zoom = (label, name, factor) =>
      button(label, () => this.zoomBy(factor), { "aria-label": name, title: name });
    const buttons = [zoom("−", "Show more", 0.5), zoom("+", "Show less, larger", 2)];
    return element("span", { class: "ddpn-zoom" }, buttons, zoom("Fit", "Show all of it", 0));
  }

  wheel(event) {
    if (!event.ctrlKey) return;
    event.preventDefault();
    const offset = event.clientX - this.pane.getBoundingClientRect().left;
    this.zoomBy(event.deltaY < 0 ? 1.25 : 0.8, offset);
  }

  /** Zoom round a point of the pane: by default what is selected, or else the middle. */
  zoomBy(factor, offset = this.chosenOffset() ?? this.pane.clientWidth / 2) {
    const share = (this.pane.scrollLeft + offset - this.left) / (this.drawn - this.left);
    this.zoom = Math.min(MOST_ZOOM, Math.max(1, this.zoom * factor));
    this.draw();
    this.pane.scrollLeft = this.left + share * (this.drawn - this.left) - offset;
  }

  chosenOffset() {
    const box = this.svg.querySelector("g.ddpx-chosen")?.getBoundingClientRect();
    const offset = box && box.left + box.width / 2 - this.pane.getBoundingClientRect().left;
    return offset > 0 && offset < this.pane.clientWidth ? offset : undefined;
  }

  draw() {
    const width = Math.floor(this.pane.clientWidth * this.zoom);
    if (!width || width === this.drawn) return;
    this.drawn = width;
    this.svg.setAttribute("width", width);
    const scale = (width - this.left) / (this.width - this.left);
    const moved = (x) => (x <= this.left ? x : this.left + (x - this.left) * scale);
    for (const [shape, original] of this.shapes) move(shape, original, moved);
    for (const box of this.svg.querySelectorAll("[data-labels]")) label(box);
    hideOverprinted(this.svg.querySelectorAll("text[data-priority]"));
    this.pin();
  }

  /** Keep the names of the rows in view. */
  pin() {
    for (const name of this.svg.querySelectorAll(".ddpn-row")) {
      name.setAttribute("transform", `translate(${this.pane.scrollLeft})`);
    }
  }
}

function move(shape, original, moved) {
  const number = (name) => Number(original.getAttribute(name));
  if (original.hasAttribute("points")) {
    // A line with an anchor, such as a zigzag, keeps its shape.
    const anchor = original.hasAttribute("data-anchored") && original.points[0].x;
    const place = (x) => (anchor === false ? moved(x) : moved(anchor) + x - anchor);
    shape.setAttribute("points", [...original.points].map((p) => `${place(p.x)} ${p.y}`).join(" "));
    return;
  }
  const name = original.hasAttribute("cx") ? "cx" : "x";
  shape.setAttribute(name, moved(number(name)));
  if (original.hasAttribute("width")) {
    const width = moved(number("x") + number("width")) - moved(number("x"));
    shape.setAttribute("width", Math.max(0.5, width));
    shape.parentNode.classList.toggle("ddpn-narrow", width < 7);
  }
}

function label(box) {
  const [x, y, width, height] = ["x", "y", "width", "height"].map((name) =>
    Number(box.querySelector("rect").getAttribute(name)),
  );
  const fits = (text) => text.length * CHARACTER_PIXELS <= width - 4;
  const lines = JSON.parse(box.dataset.labels)
    .map((choices) => choices.find(fits))
    .filter(Boolean);
  for (const old of box.querySelectorAll("text")) old.remove();
  lines.forEach((line, number) => {
    const text = box.appendChild(document.createElementNS(SVG, "text"));
    text.textContent = line;
    text.setAttribute("x", x + width / 2);
    text.setAttribute("y", y + height / 2 + 4 + LINE_PIXELS * (number - (lines.length - 1) / 2));
    text.setAttribute("text-anchor", "middle");
  });
}

/** Of texts that would overlap, show the one with the lowest priority number. */
function hideOverprinted(texts) {
  const taken = [];
  for (const text of [...texts].sort((a, b) => a.dataset.priority - b.dataset.priority)) {
    const width = text.textContent.length * CHARACTER_PIXELS;
    const lead = { start: 0, middle: 0.5, end: 1 }[text.getAttribute("text-anchor")];
    const [left, y] = [text.getAttribute("x") - lead * width, Number(text.getAttribute("y"))];
    const clear = (other) =>
      Math.abs(other.y - y) > 11 || left > other.right + 6 || left + width < other.left - 6;
    const inside =
      left > -4 && left + width < Number(text.ownerSVGElement.getAttribute("width")) + 4;
    const shown = inside && taken.every(clear);
    text.setAttribute("display", shown ? "inline" : "none");
    if (shown) taken.push({ left, right: left + width, y });
  }
}
