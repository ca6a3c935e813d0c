// Elements, links and numbers. A string only ever becomes a text node or an attribute's value, never markup.

export const params = new URLSearchParams(location.search);
export const run = Number(params.get("run") ?? 0);

// h("a.button", {href, onclick}, ...children). The attributes are optional, and children may be nested or absent.
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const drawn = ["svg", "path"].includes(tag);
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.handlers = {};
  for (const [key, value] of Object.entries(children[0]?.constructor === Object ? children.shift() : {})) {
    if (key.startsWith("on")) node[key] = node.handlers[key] = value;
    else if (key === "style") node.style.cssText = value;
    else if (value != null && value !== false) node.setAttribute(key, value);
  }
  for (const each of classes.filter(Boolean)) node.classList.add(each);
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

// Makes `old` look like `fresh` in place, so that a live update keeps focus, selection, scrolling and open folds.
export function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) return old.data === fresh.data || (old.data = fresh.data);
  for (const key in old.handlers) old[key] = null;
  Object.assign(old, (old.handlers = fresh.handlers));
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  const [had, wanted] = [[...old.childNodes], [...fresh.childNodes]];
  wanted.forEach((child, place) => (had[place] ? patch(had[place], child) : old.append(child)));
  had.slice(wanted.length).forEach((child) => child.remove());
}

export const redraw = () => dispatchEvent(new Event("redraw"));

export function url(path, query = {}) {
  const given = Object.entries({ run: run || null, ...query }).filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

// A browser would resolve an id of dots as a path.
export const episodeUrl = (id, query) =>
  /^\.+$/.test(id) ? url("/episodes/-", { id, ...query }) : url(`/episodes/${encodeURIComponent(id)}`, query);

// An evaluated task is known by its evaluation too, since ids repeat from file to file.
export const taskOf = ({ task_id, phase, evaluation }) => ({ task: task_id, phase, evaluation });
export const beforeAndAfter = ({ task_id, phase, evaluation }) =>
  url("/compare", { task: task_id, phase, after: evaluation });

const replies = {}; // each route's last one, which the server does not send again

export async function api(path, query, method = "GET") {
  const held = replies[path];
  const headers = held && method === "GET" ? { "If-None-Match": held.tag } : {};
  const reply = await fetch(new URL(url(path, query), location.origin), { method, headers });
  if (reply.status === 304) return held.body;
  const body = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(body.error.message), { status: reply.status, names: body.names });
  replies[path] = { tag: reply.headers.get("ETag"), body };
  return body;
}

export function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return value.toExponential(1).replace(".0e", "e");
  return value.toLocaleString("en", size < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
}
export const signed = (value) => (value > 0 ? "+" : "") + number(value);
export const tone = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "");
export const percent = (value) => `${Math.round(100 * value)}%`;
export const seconds = (value) => (value < 1 && value > 0 ? `${number(1000 * value)} ms` : `${number(value)} s`);
export function duration(value) {
  const minutes = Math.round(value / 60);
  if (value < 100) return seconds(value);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const when = (time, more) => new Date(1000 * time)
  .toLocaleString("en-GB", { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit", ...more });
export const short = (id) => (/^[0-9a-f]{16,}$/.test(id) ? id.slice(0, 8) : id);
export const setting = (value) => (value == null ? "–" : typeof value === "string" ? value : JSON.stringify(value));
export const weighted = ({ name, value }, weights) =>
  number(value) + (Object.hasOwn(weights, name) ? ` × ${number(weights[name])}` : "");
export const words = (name) => String(name).replaceAll("_", " ");
export const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);

export const chip = (text, kind = "") => h(`span.chip.${kind}`, text);
export const statusChip = ({ status, fault }) =>
  chip(words(fault ?? status), { completed: "", running: "busy" }[status] ?? "bad");
export const thumbIcon = (value) =>
  h("svg.thumb", { viewBox: "0 0 24 24", style: value ? "" : "rotate:180deg", role: "img",
    "aria-label": value ? "Thumbs up" : "Thumbs down" },
  h("path", { d: "M3 10h4v11H3zM7 11l4-8c2 0 3 1 3 3l-1 3h6c1 0 2 1 2 2l-2 8c0 1-1 2-2 2H7" }));

const unreadable = new Set(); // only the server knows what an image's bytes are
export function picture({ hash, node }, small = false) {
  if (unreadable.has(hash)) return !small && h("div", chip("an image that cannot be shown"));
  return h(small ? "img.thumbnail" : "img.picture", { loading: "lazy",
    src: url("/api/image", { hash, node, small: small ? 1 : null }), alt: "An image in the message",
    onerror: () => unreadable.has(hash) || (unreadable.add(hash), redraw()) });
}
export const thumbnails = ({ images }) =>
  images.length > 0 && h("span.thumbnails", images.map((each) => picture(each, true)));

export const excerpt = ([before, hit, after], room = 20) =>
  [before.length > room && "…", before.slice(-room), h("mark", hit), after];
export const card = (title, ...children) => h("section.card", h("h2", title), children);
export const empty = (...text) => h("p.empty", text);
export const tile = (label, value, note) => h("div.tile", h("dt", label), h("dd", h("b", value), h("small", note)));

// Each column is [title, cell from row, class].
export const table = (columns, rows) =>
  h("div.scroll", { tabindex: 0 },
    h("table",
      h("thead", h("tr", columns.map(([title, , kind = ""]) => h(`th.${kind}`, { scope: "col" }, title)))),
      h("tbody", rows.map((row) => h("tr", columns.map(([, cell, kind = ""]) => h(`td.${kind}`, cell(row))))))));
