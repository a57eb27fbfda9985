// The tabs. Each draws its views when it is first shown.
const VIEW_KINDS = { pane: Pane, table: Table, arena: Arena };
const tabs = data.tabs.map(([name, parts]) => {
  const tab = { panel: make("div", { role: "tabpanel", "aria-label": name, class: parts[0].pane ? "diagrams" : "sheet" }) };
  tab.button = make("button", { role: "tab", focus: () => showTab(tab), click: () => showTab(tab) }, name);
  for (const part of parts) {
    const [[kind, content]] = Object.entries(part);
    const view = kind === "text" ? null : Object.assign(new VIEW_KINDS[kind](content), { tab });
    if (view) views.push(view);
    tab.panel.append(view?.element ?? make("p", {}, content));
  }
  return tab;
});

function showTab(shown) {
  if (shown === state.tab) return;
  state.tab = shown;
  for (const { button, panel } of tabs) {
    panel.hidden = panel !== shown.panel;
    button.setAttribute("aria-selected", !panel.hidden);
    button.tabIndex = panel.hidden ? -1 : 0;
  }
  search();
}

byId("facts").append(...data.facts.map(([name, text]) => make("div", {}, make("dt", {}, name), make("dd", {}, text))));
byId("notes").append(...data.notes.map((note) => make("p", {}, note)));
byId("tabs").append(...tabs.map((tab) => tab.button));
byId("views").append(...tabs.map((tab) => tab.panel));
roving(byId("tabs"), "button", ["ArrowLeft"], ["ArrowRight"]);
byId("search").addEventListener("input", search);
byId("search").addEventListener("keydown", stepThroughMatches);
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").select();
  byId("search").focus();
});
showTab(tabs[0]);
