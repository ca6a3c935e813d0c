// What each version added to the prompt, and one version's change from its parent.

import { api, card, chip, count, empty, episodeUrl, h, number, params, table, url } from "./dom.js";

export const load = () => api("/api/prompt", { version: params.get("version") });

const line = (text) => h("div", h({ "+": "ins.good", "-": "del.bad" }[text[0]] ?? "span.muted", text.slice(2)));
const whose = (agent) => agent || "the agent";

export function view({ versions, chosen, instructions, examples, served, held_out }) {
  if (!versions.length) return empty("No version adds anything to the prompt. `--improve prompt` learns that.");
  const { version, parent, new_examples } = versions.find((each) => each.version === chosen);
  return [
    h("h1", `Version ${version}`, h("small", `against version ${parent}`)),
    h("div.split",
      h("div.stack",
        Object.entries(instructions).map(([agent, lines]) =>
          card(`Instructions for ${whose(agent)}`, h("div.text.mono", lines.map(line)))),
        new_examples > 0 && card(count(new_examples, "new example"),
          examples.map(({ episode_id, agent, scope, text }) => h("div.reward",
            h("div.row", h("a", { href: episodeUrl(episode_id) }, "Its episode"), h("small", agent), scope && chip(scope)),
            h("p.text.mono", text))),
          new_examples > examples.length && h("small", `${number(new_examples - examples.length)} more are left out.`))),
      h("aside", card("Versions", table([
        ["Version", (each) => [h("a", { href: url("/prompt", { version: each.version }) }, each.version), " ",
          each.version === served && chip("served", "busy")]],
        ["Change", (each) => [each.new_examples > 0 && count(each.new_examples, "example"),
          each.has_new_instructions && "instructions"].filter(Boolean).map((text) => h("div", text))],
        ["Held out", (each) => number(held_out[each.version]), "figure"],
      ], versions.toReversed())))),
  ];
}
