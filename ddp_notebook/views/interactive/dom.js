/** An element. Children are nodes or text, so nothing of the user's is ever read as HTML. */
export function element(tag, attributes = {}, ...children) {
  const made = ["svg", "path"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else if (value !== undefined) made.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child || child === 0) made.append(child);
  return made;
}

export function button(label, onclick, attributes = {}) {
  return element("button", { type: "button", onclick, ...attributes }, label);
}

export function soft(text) {
  return text && element("span", { class: "ddpx-soft" }, text);
}

/** A labelled menu, or nothing if there is no choice to make. */
export function menu(name, labels, chosen, choose) {
  if (labels.length < 2) return null;
  const options = labels.map((label) => element("option", {}, label));
  const onchange = (event) => choose(event.target.selectedIndex);
  const select = element("select", { "aria-label": name, "data-key": name, onchange }, options);
  select.selectedIndex = chosen;
  return element("label", {}, `${name} `, select);
}

/** Replace an element's children, keeping the focus on the control with the same data-key. */
export function refill(parent, ...children) {
  const active = parent.getRootNode().activeElement;
  const key = parent.contains(active) && active.dataset.key;
  parent.replaceChildren(...children.flat().filter(Boolean));
  if (key) parent.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

export function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB"];
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(2))} ${units[power]}`;
}

export function count(n, noun) {
  return `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
}
