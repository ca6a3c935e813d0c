// The list of episodes, and its filters, which live in the address.

import {
  api, chip, empty, episodeUrl, h, number, params, percent, run, seconds, statusChip, table, url, when, words,
} from "./dom.js";

const query = Object.fromEntries(params);

// Each request searches for a moment and says where it stopped. They follow each other until the page is full.
export async function load(show) {
  let found = { episodes: [], before: query.before };
  while (true) {
    const part = await api("/api/episodes", { ...query, before: found.before, found: found.episodes.length });
    found = { ...part, episodes: [...found.episodes, ...part.episodes] };
    if (found.before === null || found.episodes.length >= found.page) return found;
    show({ ...found, searching: true });
  }
}

function submit(event) {
  event.preventDefault();
  location.assign(url("/episodes", Object.fromEntries(new FormData(event.currentTarget))));
}

export function frame() {
  const input = (label, name, more) => h(`label.${name}`, label, h("input", { name, value: query[name], ...more }));
  const choice = (label, name, options) => h("label", label, h("select", { name, "aria-label": label },
    ["", ...options].map((value) => h("option", { value, selected: value === query[name] }, words(value || "any")))));
  return [h("h1", "Episodes"), h("form.card.filters", { onsubmit: submit },
    input("Text", "text", { type: "search", placeholder: "In messages or output" }),
    input("Step", "step", { type: "number", min: 0 }), input("Task", "task"), input("Agent", "agent"),
    input("Reward from", "min", { type: "number", step: "any" }),
      input("Reward to", "max", { type: "number", step: "any" }),
    choice("Status", "status", ["completed", "failed", "timed_out", "running", "outage", "interrupted"]),
    choice("Phase", "phase", ["train", "eval", "live", "imported"]),
    query.skipped && input("Skipped as", "skipped"),
    h("button.primary", "Filter"),
    params.size > Number(run > 0) && h("a.button", { href: url("/episodes") }, "Clear"))];
}

export function view({ episodes, before, searched, searching }) {
  const origin = (each) => (each.trained_step ? `step ${each.trained_step}` : `${each.phase}, v${each.policy_version}`);
  return [
    frame(),
    episodes.length > 0 && h("section.card.list", table([
      ["Episode", (each) => h("a.stop.clip", { href: episodeUrl(each.id) }, each.prompt || each.id), "wide"],
      ["Answer", (each) => h("span.clip.mono", each.answer), "wide.extra"],
      ["Reward", (each) => h("b", number(each.reward)), "figure"],
      ["Status", (each) => [statusChip(each), " ", each.parent_id && chip("branch"),
        each.guide && chip(`guided: ${each.guide}`)], "status"],
      ["From", origin, "extra"],
      ["Task", (each) => h("a.clip.short", { href: url("/episodes", { task: each.task_id, phase: each.phase }) },
        each.task_id), "extra"],
      ["Calls", (each) => each.calls, "figure.extra"],
      ["Took", (each) => each.ended && seconds(each.ended - each.started), "figure.extra"],
      ["Began", (each) => when(each.started), "muted.extra"],
    ], episodes)),
    searching ? empty(`Searching: ${percent(searched)} of the run so far.`)
      : !episodes.length && empty("No episode matches."),
    h("div.row.pages",
      query.before && h("a.button", { href: url("/episodes", { ...query, before: null }) }, "← Newest"),
      before && !searching && h("a.button", { href: url("/episodes", { ...query, before }) }, "Older →")),
  ];
}
