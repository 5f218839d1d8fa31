#include "predictor/calibration/builtin_text.h"

namespace hotrow {
namespace {

constexpr std::string_view scored_passages[] = {
    "Mount Tambora is a volcano on the island of Sumbawa, in southern Indonesia. Its eruption in April 1815 was the "
    "largest in recorded history, lowering the summit from an estimated 4,300 metres to about 2,850 and leaving a "
    "caldera six kilometres wide. The explosions were mistaken for cannon fire on Java, where the British "
    "lieutenant-governor, Stamford Raffles, later gathered reports from merchants and naval officers. At least 10,000 "
    "islanders died at once, and famine killed many more on neighbouring Lombok and Bali.\n\nSulphur carried into the "
    "stratosphere cooled the Northern Hemisphere by around half a degree Celsius. In June 1816 snow fell in Quebec "
    "and New England; failed harvests drove farmers from Vermont towards Ohio, while bread riots broke out in France "
    "and typhus spread through Ireland. Kept indoors by rain near Lake Geneva, the eighteen-year-old Mary Shelley "
    "began the story that was published in 1818 as Frankenstein.\n\nThe connection between these events went "
    "unrecognised for a century. It was confirmed by layers of sulphate in ice cores drilled in Greenland and "
    "Antarctica. In 2004 archaeologists excavating a gully on the mountain's flank uncovered a carbonised house, with "
    "bronze bowls, pottery and stores of rice. The surrounding forest became a national park in 2015, and instruments "
    "still register occasional tremors beneath the crater floor.",

    R"(import heapq
import math


class NoRoute(LookupError):
    pass


def cheapest_route(timetable: dict, origin: str, goal: str, transfer_fee: float = 1.5):
    """Return (fare, stops). `timetable` maps a stop to (neighbour, line, price) tuples."""
    queue = [(0.0, origin, "", [origin])]
    settled = {}
    while queue:
        fare, stop, line, path = heapq.heappop(queue)
        if stop == goal:
            return round(fare, 2), path
        if settled.get((stop, line), math.inf) <= fare:
            continue
        settled[stop, line] = fare
        for neighbour, next_line, price in timetable.get(stop, ()):
            assert price >= 0, "refunds would break the search order"
            extra = transfer_fee if line and next_line != line else 0
            heapq.heappush(queue, (fare + price + extra, neighbour, next_line, [*path, neighbour]))
    raise NoRoute("nothing connects %r to %r" % (origin, goal))


def test_changing_lines_costs_extra():
    network = {
        "airport": [("museum", "red", 3.25), ("zoo", "express", 9)],
        "museum": [("zoo", "blue", 2)],
    }
    assert cheapest_route(network, "airport", "zoo") == (6.75, ["airport", "museum", "zoo"])
)",

    "User: We leave at 8:40 and have 315 km to drive. If we average 90 km/h, when do we arrive?\n"
    "Assistant: Driving takes 315 / 90 = 3.5 hours, so you would get there at 12:10. With a 25-minute break, expect "
    "12:35.\nUser: The car uses 6 litres per 100 km and fuel is 1.80 a litre. Split the round trip between three of "
    "us, please.\nAssistant: Here are the steps:\n- Distance: 315 * 2 = 630 km\n- Fuel: 6.3 * 6 = 37.8 litres\n"
    "- Cost: 37.8 * 1.80 = 68.04\n\nEach person owes **22.68**.\nUser: My niece gets carsick. Why does that happen?\n"
    "Assistant: Her inner ear senses motion while her eyes, fixed on a book or screen, report that she is sitting "
    "still. The brain responds to the conflict with nausea. Looking at the horizon, fresh air and a light breakfast "
    "usually help. Ask a pharmacist before giving her any tablets.\n"
    "User: OK. Give me a puzzle to keep her busy.\nAssistant: A farm has hens and goats, with 11 heads and 30 legs "
    "in total. How many are goats? The answer is four, since 4 * 4 + 7 * 2 = 30.",

    "Seit Montag fahren zwischen den beiden Städten wieder Nachtzüge. Nach Angaben der Bahn waren die Schlafwagen "
    "schon nach wenigen Stunden ausgebucht. Kritiker halten die Fahrkarten jedoch für zu teuer und fordern, dass "
    "endlich auch die maroden Brücken entlang der Strecke erneuert werden.\n\n"
    "Les abeilles communiquent grâce à une sorte de danse qui indique la direction et la distance des fleurs. "
    "Lorsqu'une ouvrière revient à la ruche, ses compagnes la suivent dans l'obscurité, puis s'envolent à leur tour. "
    "En hiver, elles se serrent autour de la reine afin de conserver la chaleur.\n\n"
    "El desierto de Atacama, en el norte de Chile, es uno de los lugares más secos del planeta. Sus cielos despejados "
    "atraen a astrónomos de todo el mundo, que han instalado allí enormes telescopios. Sin embargo, cuando llueve lo "
    "suficiente, las semillas dormidas despiertan y la llanura se cubre de flores durante unas pocas semanas.",

    "Hospitals have spent fortunes on new drugs, but one of their most stubborn problems is noise. Monitors beep, "
    "trolleys rattle and somebody arrives at four in the morning to measure a temperature that was normal at "
    "midnight. Patients on a busy ward commonly lose an hour or two of sleep each night, just when their bodies need "
    "it most. Among the elderly, the result can be confusion, falls and a longer stay.\n\nWhy has so obvious a harm "
    "been tolerated? Part of the explanation lies in incentives. A manufacturer may be sued over an alarm that "
    "failed to ring, but never over a thousand that rang for nothing. Laboratories want blood drawn before dawn so "
    "that results are ready for the doctors' rounds. Each decision is sensible on its own, and nobody is responsible "
    "for the sum. Staff, meanwhile, learn to ignore the din, which defeats its purpose.\n\nThe remedies are almost "
    "embarrassingly cheap. Thresholds can be adjusted to the individual, routine checks postponed for those at low "
    "risk, and corridor lights dimmed after ten. Earplugs cost pennies. Trials of such measures have been small, and "
    "it is hard to run a blinded experiment on silence, so sceptics are right to ask for better data. Yet the burden "
    "of proof seems oddly placed. If a pill caused exhaustion and delirium in a comparable share of those who "
    "swallowed it, regulators would demand a warning on the box. Architects planning the next generation of clinics "
    "should be asked to spend a night in the present one.",

    R"(// Retries a request with growing pauses until the server answers.
export async function fetchOrders(customerId, { attempts = 4, signal } = {}) {
  const url = `/api/v2/customers/${encodeURIComponent(customerId)}/orders?limit=50`;
  for (let i = 0; i < attempts; i++) {
    const response = await fetch(url, { headers: { Accept: "application/json" }, signal });
    if (response.ok) {
      const { items } = await response.json();
      return items.filter((order) => order.status !== "cancelled");
    }
    if (response.status < 500) throw new Error(`Request failed: ${response.statusText}`);
    await new Promise((resolve) => setTimeout(resolve, 250 * 2 ** i));
  }
  return [];
}

#!/bin/bash
set -euo pipefail
target="${1:?usage: archive DIRECTORY}"
mkdir -p "$target"
find logs -name '*.log' -mtime +30 -print0 | while IFS= read -r -d '' file; do
  gzip -c "$file" > "$target/${file##*/}.gz" && echo "archived $file" >&2
done

{
  "name": "order-dashboard",
  "version": "1.4.2",
  "private": true,
  "scripts": {"build": "vite build", "lint": "eslint src"}
}
)",

    "On the ninth day of the drought the boy was sent to fetch the well-digger. He found her asleep beneath a cart, "
    "boots crossed, with a yellow dog keeping watch over her shovels. She was much smaller than the stories had led "
    "him to expect.\n\n\"Who's paying?\" she asked, without opening her eyes.\n\n\"My grandfather. He says you can "
    "have the mule.\"\n\n\"Then it's either a bad mule or a bad well.\"\n\nThey walked back together along the dry "
    "creek, while grasshoppers sprang out of the stubble like sparks. She carried no forked stick and muttered no "
    "charms. Instead she stopped to crumble clay between her fingers, asked where the frost lingered in spring, and "
    "spent a long time studying a line of ants. By evening half the village was trailing after them, pretending to "
    "have business in the same direction. When she finally drove her spade into the ground, it was in the middle of "
    "the old man's prize rose bed.\n\nNobody breathed. Grandfather had planted those bushes the year he came home "
    "from the war, and had once chased a tax collector down the lane for leaning on them. He came slowly across the "
    "yard, took off his jacket, and folded it over the fence.\n\n\"I always wondered why they did so well,\" he said. "
    "\"Bring the lamp, child, and find me something to dig with. We shall be here until morning, and the mule can pull "
    "the bucket.\"",

    "学习一门外语需要时间和耐心。老师建议我们每天坚持阅读半个小时，\n"
    "遇到不认识的词先猜意思，然后再查字典。这个方法虽然简单，效果却很好。\n\n"
    "Байкал считается самым глубоким озером на Земле. В него впадает более\n"
    "трёхсот рек, а вытекает только Ангара. Учёные каждый год находят здесь\n"
    "новые виды животных, которые больше нигде не встречаются.\n\n"
    "天気予報によると、明日の午後から台風が近づくそうです。電車が止まるかも\n"
    "しれないので、今日のうちに水と食べ物を買っておきましょう。",
};

}  // namespace

std::span<const std::string_view> scoring_passages() { return scored_passages; }

}  // namespace hotrow
