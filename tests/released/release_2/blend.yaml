story: {problem: tokens, data: shards, weight: {0: 3, 25: 1}}
sums: {problem: text_file, data: sums.txt}
