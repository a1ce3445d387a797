# Writes the Stan program and data that brms makes of the model: Rscript brms.R FOLDER
suppressMessages(library(brms))
setwd(commandArgs(trailingOnly = TRUE))
data <- read.csv("data.csv")
data$status <- ifelse(data$y > 0, "none", "left")
model <- y | cens(status) ~ s(x1, k = 10) + s(x2, k = 10) + s(x3, k = 10) + s(x4, k = 10)
writeLines(stancode(model, data), "model.stan")
arrays <- lapply(unclass(standata(model, data)), function(x) if (is.array(x)) x else jsonlite::unbox(x))
jsonlite::write_json(arrays, "data.json", digits = NA)
