// Chooses the page by its address, and keeps it up to date. A page is `load(show)`, then `view(data)`, and once
// `opened(data)`.

import * as compare from "./compare.js";
import { empty, h, patch, run, url } from "./dom.js";
import * as episode from "./episode.js";
import * as episodes from "./episodes.js";
import * as overview from "./overview.js";
import * as prompt from "./prompt.js";

const SECTIONS = [
  ["/", "Overview", overview], ["/episodes", "Episodes", episodes], ["/compare", "Compare", compare],
  ["/prompt", "Prompt", prompt],
];
const [section, title, listed] = SECTIONS.findLast(([path]) => location.pathname.startsWith(path));
const page = location.pathname === section ? listed : episode;
const [root, notice] = [document.documentElement, document.getElementById("notice")];
let data, shown;

function switchTheme() {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = dark ? "light" : "dark";
}

function draw() {
  const names = data.names ?? [];
  const choose = ({ target }) => location.assign(url(section, { run: target.selectedIndex || null }));
  document.title = [title, names[run], "lightning-rl"].filter(Boolean).join(" · ");
  patch(document.querySelector("header"), h("header",
    h("span.brand", h("img", { src: "/static/icon.svg", alt: "" }), h("span", "lightning-rl")),
    h("nav", SECTIONS.map(([path, name]) =>
      h("a", { href: url(path), "aria-current": path === section && "page" }, name))),
    names.length > 1
      ? h("select", { "aria-label": "Run", onchange: choose },
        names.map((name, at) => h("option", { selected: at === run }, name)))
      : h("span.muted.clip", names[0]),
    h("button.plain", { "aria-label": "Switch between light and dark", onclick: switchTheme }, "◐")));
  const content = data.failure ? [page.frame?.(), empty(data.failure)] : page.view(data);
  patch(document.querySelector("main"), h("main", { id: "main", tabindex: -1 }, content));
}

function show(fresh) {
  const text = JSON.stringify(fresh);
  if (text === shown) return;
  const isFirst = !data;
  [data, shown] = [fresh, text];
  draw();
  if (isFirst && !data.failure) page.opened?.(data);
}

async function refresh() {
  try {
    show(await page.load(data ? () => {} : show));
    notice.textContent = "";
    root.classList.remove("stale");
  } catch (error) {
    root.classList.add("stale");
    if ([400, 404].includes(error.status)) show({ failure: error.message, names: error.names });
    else if (error.status === 401) location.reload(); // which asks for the key
    else notice.textContent = `Not updating: ${error.message.replace(/\.$/, "")}. The run may have ended, and ` +
      "`lightning-rl ui RUN_DIR` shows it again.";
  }
}

const isAwaited = () => data?.runs?.some(({ activity }) => ["evaluating", "running"].includes(activity));

function sayWhenLeaving() {
  if (!(document.hidden && isAwaited())) return;
  fetch(url("/api/overview", { leaving: 1, held: data.runs[run].cursor }), { keepalive: true }).catch(() => {});
}

// A page that is slow to load is loaded less often, so that it takes at most a tenth of the server's time.
// But `train` and `eval` wait at their end for the overview to fetch the result, so it asks them often enough.
async function poll() {
  const began = performance.now();
  const aiming = document.querySelector(".list tbody:is(:hover, :focus-within)"); // rows must not move under a click
  if (!data || !(document.hidden || aiming)) await refresh();
  const longest = isAwaited() ? 5000 : Infinity;
  setTimeout(poll, Math.min(longest, Math.max(2000, 10 * (performance.now() - began))));
}

addEventListener("redraw", draw);
addEventListener("refresh", refresh);
addEventListener("visibilitychange", sayWhenLeaving);
addEventListener("keydown", (event) => {
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const stops = [...document.querySelectorAll(".stop")];
  const here = stops.indexOf(document.activeElement.closest(".stop"));
  const target = { j: stops[here + 1], k: stops[here - 1], "/": document.querySelector("[type=search]") }[event.key];
  if (target) event.preventDefault();
  target?.focus();
});
if (localStorage.theme) root.dataset.theme = localStorage.theme;
poll();
