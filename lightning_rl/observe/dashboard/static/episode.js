// One episode: its conversation, its rewards, its spans and what its agent printed.

import { call } from "./conversation.js";
import {
  api, card, chip, count, empty, episodeUrl, h, number, params, redraw, seconds, statusChip, sum, tile, url, when,
} from "./dom.js";

const first = Number(params.get("first") ?? 0);
let tint = true, refusal = "";

const named = () => params.get("id") ?? decodeURIComponent(location.pathname.slice("/episodes/".length));
export const load = () => api("/api/episode", { id: named(), first });

function thumbs(episode) {
  const given = episode.rewards.find((each) => each.name === "thumbs" && !each.response_id && !each.agent)?.value;
  const post = (value) => async () => {
    const body = JSON.stringify({ episode_id: episode.id, name: "thumbs", value });
    refusal = await api("/v1/rewards", {}, { method: "POST", headers: { "Content-Type": "application/json" }, body })
      .then(() => "", (error) => `The reward was not stored: ${error.message}`);
    dispatchEvent(new Event(refusal ? "redraw" : "refresh"));
  };
  const icon = (value) => h("svg.thumb", { viewBox: "0 0 24 24", style: value ? "" : "rotate:180deg" },
    h("path", { d: "M3 10h4v11H3zM7 11l4-8c2 0 3 1 3 3l-1 3h6c1 0 2 1 2 2l-2 8c0 1-1 2-2 2H7" }));
  return [h("div.row", [["Thumbs up", 1], ["Thumbs down", 0]].map(([label, value]) =>
    h("button", { "aria-pressed": String(given === value), onclick: post(value) }, icon(value), label))),
  h("p.bad", { role: "alert" }, refusal)];
}

function rewards(episode) {
  const target = ({ response_id, agent }) => {
    const place = episode.calls.find((each) => each.response_id === response_id)?.place;
    return [response_id && (place == null ? "one call" : `call ${place}`), agent].filter(Boolean).join(", ");
  };
  return card("Rewards", h("div", episode.rewards.map((each) => h("div.reward",
    h("div.row", h("span", each.name), h("small", target(each)), each.judge && chip(`model-labelled by ${each.judge}`),
      h("span.gap"), h("b", number(each.value))),
    each.reason && h("p.text.muted", each.reason),
    each.comment && h("p.text", h("span.muted", "Comment: "), each.comment),
    each.correction && h("p.text", h("span.muted", "Correction: "),
      typeof each.correction === "string" ? each.correction : JSON.stringify(each.correction))))), thumbs(episode));
}

function additions({ calls }) {
  const byAgent = new Map(calls.filter((each) => each.additions).map((each) => [each.agent, each.additions]));
  return byAgent.size > 0 && card("Added to the prompt", [...byAgent].map(([agent, { version, episodes }]) =>
    h("div.row", h("span", `Version ${version}`), h("small", agent),
      episodes.map((id, place) => h("a", { href: episodeUrl(id) }, `example ${place + 1}`)))));
}

function waterfall(episode, spans, more) {
  const calls = episode.calls.map((each) =>
    ({ ...each, name: `call ${each.place} ${each.agent ?? ""}`, parent_id: episode.span_id }));
  const all = [...calls, ...spans].sort((one, other) => one.started - other.started);
  const start = Math.min(episode.started, all[0]?.started ?? Infinity);
  const end = Math.max(episode.ended ?? start, ...all.map((span) => span.ended));
  const [children, seen] = [Map.groupBy(all, (span) => span.parent_id), new Set()];
  const share = (time) => (100 * time) / (end - start || 1);
  function rows(span, depth) {
    if (seen.has(span)) return null;
    seen.add(span);
    const kind = span.error ? "bad" : span.place == null ? "" : "busy";
    const bar = [h("span.clip", { style: `padding-left:${Math.min(depth, 6) * 0.6}em`, title: span.name }, span.name),
      h("span.track", h(`i.${kind}`,
        { style: `left:${share(span.started - start)}%;width:${share(span.ended - span.started)}%` })),
      h("small", seconds(Math.max(0, span.ended - span.started)))];
    const facts = Object.entries({ ...span.attributes, ...(span.error && { error: span.error }) })
      .map(([name, value]) =>
        h("div", h("span.muted", `${name}: `), typeof value === "string" ? value : JSON.stringify(value)));
    return [span.place != null ? h("a.span", { href: `#call-${span.place}` }, bar)
      : facts.length ? h("details", h("summary.span", bar), h("div.text.mono", facts)) : h("div.span", bar),
    children.get(span.span_id)?.map((child) => rows(child, depth + 1))];
  }
  const whole = { name: "episode", span_id: episode.span_id, started: episode.started, ended: episode.ended ?? end };
  // Spans whose parent never arrived come after the tree.
  return card("Timeline", h("div.scroll", rows(whole, 0), all.map((span) => rows(span, 1))),
    more > 0 && h("small", `${count(more, "later span")} left out.`));
}

export function view({ episode, spans, more_spans, has_tokenizer, page }) {
  const { calls, id } = episode;
  const task = { task: episode.task_id, phase: episode.phase };
  const sampled = calls.some((each) => each.tokens.length);
  const turn = (first, label) => h("a.button", { href: episodeUrl(id, { first }) }, label);
  const printed = (title, text) => text && card(title, h("div.scroll.text.mono", { tabindex: 0 }, text));
  return [
    h("div.row.title", h("h1", "Episode ", h("span.mono", id)), statusChip(episode), h("span.gap"),
      h("a.button", { href: url("/compare", { episode: id }) }, "Its group"),
      h("a.button", { href: url("/compare", task) }, "Before and after")),
    h("dl.tiles",
      tile("Reward", number(episode.reward), episode.reward == null ? "unscored"
        : episode.trained_step ? `trained in step ${episode.trained_step}` : "not trained"),
      tile("Task", h("a.clip", { href: url("/episodes", task) }, episode.task_id),
        `${episode.phase}, version ${episode.policy_version}`),
      tile("Calls", number(episode.recorded),
        calls.length === episode.recorded && `${count(sum(calls.map((each) => each.output_tokens)), "token")} sampled`),
      tile("Took", episode.ended ? seconds(episode.ended - episode.started) : "–", `from ${when(episode.started)}`),
      episode.parent_id && tile("Branched",
        h("a", { href: episodeUrl(episode.parent_id) }, `at call ${episode.branch_point}`),
        episode.diverged ? "it left the record too early" : episode.by_surprise ? "where the reply was unlikely"
          : "earlier calls were replayed")),
    episode.error && h("section.finding", h("h2", "What went wrong"), h("p.text", episode.error)),
    h("div.split",
      h("section.card",
        h("div.row", h("h2", "Conversation"), h("span.gap"),
          sampled && tint && h("small.scale", "likely", h("i"), "unlikely"),
          sampled && h("button", { "aria-pressed": String(tint), onclick: () => ((tint = !tint), redraw()) },
            "Tokens")),
        sampled && tint && !has_tokenizer &&
          h("p.muted", "Tokens are shown by id, because the model's tokenizer.json is not on this machine."),
        calls.length ? calls.map((each) => call(each, { tint })) : empty("This episode has no model call to show."),
        h("div.row.pages",
          first > 0 && turn(Math.max(0, first - page), "← Earlier calls"),
          first + page < episode.recorded && turn(first + page, "Later calls →"))),
      h("aside", printed("Answer", episode.answer), rewards(episode), additions(episode),
        waterfall(episode, spans, more_spans), printed("The agent's stderr", episode.stderr))),
  ];
}
