const SELECTED = "ddpn-selected";

/**
 * The split or bucket, as `{ kind, number }`, that is selected in every view of one layout in the
 * page. `show` hears of what another view selects.
 */
export class SharedSelection {
  constructor(layout, show) {
    // Each output has its own copy of this class, so the page holds what they share.
    globalThis.ddpnSelections ??= new Map();
    this.layout = layout;
    document.addEventListener(SELECTED, ({ detail }) => {
      if (detail !== this && detail.layout === layout) show(this.current);
    });
  }

  get current() {
    return globalThis.ddpnSelections.get(this.layout);
  }

  set(kind, number) {
    if (this.current?.kind === kind && this.current.number === number) return;
    globalThis.ddpnSelections.set(this.layout, { kind, number });
    document.dispatchEvent(new CustomEvent(SELECTED, { detail: this }));
  }
}
