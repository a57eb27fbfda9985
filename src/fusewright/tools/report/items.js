"use strict";
// Selecting, linking and searching. Names come from the model, so they reach the page only as text, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const SVG_TAGS = new Set(["svg", "g", "rect", "text", "path", "line", "title"]);
const MOST_LINKS = 12;

function make(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) element.append(child);
  return element;
}

// An item is anything that can be found and selected: a box, a block of the arena or a row of a table. Items exist
// whether or not they are drawn. Each belongs to a view, which has a `name`, a `tab` and these methods:
//   refresh()     marks what it has drawn as selected or matching
//   reveal(item)  opens whatever hides the item, scrolls to it and returns its element
const items = [];
const itemsByOrigin = new Map();
const views = [];
const state = { tab: null, chosen: null, selected: new Set(), words: [], found: [], matches: new Set(), nextMatch: 0 };

function register(item, view, parent) {
  Object.assign(item, { view, parent });
  items.push(item);
  for (const origin of item.origins) {
    if (itemsByOrigin.has(origin)) itemsByOrigin.get(origin).push(item);
    else itemsByOrigin.set(origin, [item]);
  }
}

const detailsOf = (item) => item.details ?? item.view.details(item);

function withAncestors(members) {
  const all = new Set();
  for (let item of members) for (; item && !all.has(item); item = item.parent) all.add(item);
  return all;
}

function refresh() {
  for (const view of views) if (view.tab === state.tab) view.refresh();
}

function mark(element, item) {
  element.classList.toggle("selected", state.selected.has(item));
  element.classList.toggle("match", state.matches.has(item));
}

// What stands for an item in the other views. Several kernels may share a node, such as a view of their input, so the
// items that come from its own nodes are first.
function relatives(chosen) {
  const sharers = (origin) => itemsByOrigin.get(origin).filter((item) => item.view === chosen.view).length;
  const ranked = chosen.origins.map((origin) => [origin, sharers(origin) > 1]).sort((a, b) => a[1] - b[1]);
  const family = (item) => (item.family === chosen.family ? 0 : 1);
  const found = ranked.flatMap(([origin]) => itemsByOrigin.get(origin).toSorted((a, b) => family(a) - family(b)));
  return Map.groupBy([...new Set(found)].filter((item) => item.view !== chosen.view), (item) => item.view);
}

function select(chosen) {
  const related = relatives(chosen);
  state.chosen = chosen;
  state.selected = withAncestors([chosen, ...[...related.values()].flat()]);
  const entries = detailsOf(chosen).filter(([name, text]) => text && name !== "source nodes");
  if (chosen.origins.length) entries.unshift(["source nodes", chosen.origins.join(", ")]);
  const lines = entries.flatMap(([name, text]) => [make("dt", {}, name), make("dd", {}, text)]);
  for (const view of views.filter((view) => related.has(view))) {
    const members = related.get(view);
    if (view.followsSelection && view.tab === state.tab) view.reveal(members[0]);
    const links = members.slice(0, MOST_LINKS).map((item) => make("button", { click: () => jumpTo(item).focus() }, item.title));
    const rest = members.length > MOST_LINKS ? `and ${members.length - MOST_LINKS} more` : "";
    lines.push(make("dt", {}, view.name), make("dd", {}, links, rest));
  }
  byId("details").replaceChildren(make("h2", {}, chosen.title), entries.length ? "" : chosen.caption, make("dl", {}, lines));
  refresh();
}

function jumpTo(item) {
  if (item.view.tab !== state.tab) showTab(item.view.tab);
  if (item.view.hidesMismatches && state.words.length && !state.matches.has(item)) {
    byId("search").value = "";
    search();
  }
  select(item);
  return item.view.reveal(item);
}

function search() {
  state.words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const textOf = (item) => (item.text ??= [item.title, item.caption, ...item.origins, ...searchable(item)].join("\n").toLowerCase());
  const searchable = (item) => item.texts ?? item.details.flat();
  const fits = (item) => item.view.tab === state.tab && item.title && state.words.every((word) => textOf(item).includes(word));
  state.found = state.words.length ? items.filter(fits) : [];
  state.matches = withAncestors(state.found);
  state.nextMatch = 0;
  byId("found").value = state.words.length ? `${state.found.length} found` : "";
  for (const view of views) if (view.tab === state.tab) view.searched?.();
  refresh();
}

function stepThroughMatches(event) {
  const { found } = state;
  if (event.key !== "Enter" || !found.length) return;
  const place = event.shiftKey ? (state.nextMatch + 2 * found.length - 2) % found.length : state.nextMatch;
  byId("found").value = `${place + 1} of ${found.length}`;
  jumpTo(found[place]);
  state.nextMatch = (place + 1) % found.length;
}

// A list of elements is one stop for the Tab key, and the arrow keys move within it.
function roving(container, selector, previous = ["ArrowUp"], next = ["ArrowDown"]) {
  const members = () => [...container.querySelectorAll(selector)];
  container.addEventListener("focusin", ({ target }) => {
    if (!target.matches(selector)) return;
    for (const other of container.querySelectorAll(`${selector}[tabindex="0"]`)) other.tabIndex = -1;
    target.tabIndex = 0;
  });
  container.addEventListener("keydown", (event) => {
    if (!event.target.matches(selector)) return;
    const all = members();
    const here = all.indexOf(event.target);
    const step = previous.includes(event.key) ? here - 1 : next.includes(event.key) ? here + 1 : null;
    const target = { Home: 0, End: all.length - 1 }[event.key] ?? step;
    if (target !== null) all[target]?.focus();
    else if (event.key === "Enter" || event.key === " ") event.target.dispatchEvent(new MouseEvent("click", { bubbles: true }));
    else return;
    event.preventDefault();
  });
}
