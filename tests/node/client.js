// Uses OpenAI's Node SDK as an application would, and prints what it got as JSON.
import OpenAI from "openai";
import { zodResponseFormat } from "openai/helpers/zod";
import { z } from "zod";

const [baseURL, scenario] = process.argv.slice(2);
const client = new OpenAI({ baseURL, apiKey: "key-a", maxRetries: 0 });
const ask = (content) => ({ model: "big", temperature: 0, messages: [{ role: "user", content }] });

const scenarios = {
  async text() {
    const buffered = await client.chat.completions.create(ask("Say hello."));
    const streamed = await client.chat.completions.stream(ask("Say hello.")).finalContent();
    const response = await client.responses.create({ model: "big", input: "Say hello." });
    return [buffered.choices[0].message.content, streamed, response.output_text];
  },

  async parse() {
    const response_format = zodResponseFormat(z.object({ sunny: z.boolean() }), "weather");
    const reply = await client.chat.completions.parse({ ...ask("Is it sunny?"), response_format });
    return reply.choices[0].message.parsed;
  },

  async tools() {
    const cities = [];
    const weather = {
      name: "weather",
      description: "The weather in a city",
      parameters: { type: "object", properties: { city: { type: "string" } } },
      parse: JSON.parse,
      function: ({ city }) => cities.push(city) && "sunny",
    };
    const tools = [{ type: "function", function: weather }];
    const runner = client.chat.completions.runTools({ ...ask("Weather?"), tools, stream: true });
    return { answer: await runner.finalContent(), cities };
  },

  async failure() {
    return client.chat.completions.stream(ask("Hi")).finalContent().catch((error) => error.code);
  },
};

console.log(JSON.stringify(await scenarios[scenario]()));
