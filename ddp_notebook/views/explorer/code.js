import { button, element, soft } from "../interactive/dom.js";
import { grouped, positionsIn } from "./outline.js";

/** A split as Python, with the model's names, under the lines that each part came from. */
export function listing(graph, split, parameters) {
  let source;

  function statement(position) {
    const node = graph.nodes[position];
    const call = (node.call || node.op).split(/⟨(\d+)⟩/).map((piece, place) => {
      if (place % 2 === 0) return piece;
      const { name } = graph.inputs[piece];
      return parameters.has(name) ? element("span", { class: "ddpx-parameter" }, name) : name;
    });
    const heading = node.source !== source && node.source;
    source = node.source;
    return [
      heading && element("div", { class: "ddpx-comment" }, `# ${heading}`),
      element("div", {}, `${node.name} = `, call, soft(node.value && `  # ${node.value}`)),
    ];
  }

  function lines(item) {
    if (!item.children) return statement(item.positions[0]);
    if (!item.like) return item.children.flatMap(lines);
    source = undefined;
    const unfold = () => {
      source = undefined;
      folded.replaceWith(...item.children.flatMap(lines).filter(Boolean));
    };
    const link = button(`▸ ${item.path}: ${item.like}`, unfold, { class: "ddpx-link" });
    const folded = element("div", { class: "ddpx-comment" }, link);
    return [folded];
  }

  const tree = grouped(graph.nodes, positionsIn(graph.nodes, split));
  return element("pre", { class: "ddpx-listing" }, tree.flatMap(lines));
}
