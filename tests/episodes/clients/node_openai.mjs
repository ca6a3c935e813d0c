// Calculator on Node's openai package.
import OpenAI from "openai";

const client = new OpenAI();
const properties = { a: { type: "integer" }, b: { type: "integer" }, note: { type: "string" } };
const tools = [{ type: "function", function: { name: "multiply", parameters: { type: "object", properties } } }];
const messages = [{ role: "user", content: process.argv[2] }];

for (let turn = 0; turn < 5; turn++) {
  const { message } = (await client.chat.completions.create({ model: "gpt-4o-mini", messages, tools })).choices[0];
  if (!message.tool_calls) {
    console.log(message.content);
    break;
  }
  messages.push(message);
  for (const call of message.tool_calls) {
    const { a, b } = JSON.parse(call.function.arguments);
    messages.push({ role: "tool", tool_call_id: call.id, content: String(a * b) });
  }
}
