# Fits each panel that with_fixest.py wrote into a folder, and writes the results beside them.
suppressPackageStartupMessages(library(fixest))
setFixest_notes(FALSE)
setFixest_nthreads(1)
setwd(commandArgs(trailingOnly = TRUE)[1])

fit_panel <- function(panel) {
  data <- read.csv(panel$file)
  # These options remove the differences that docs/coming-from.md lists.
  given <- list(as.formula(panel$formula), data = data, fixef.rm = "infinite_coef",
                fixef.tol = 1e-10, fixef.iter = 1e5, weights = if (panel$weighted) data$w)
  linear <- panel$family == "gaussian"
  model <- if (linear) do.call(feols, given) else
    do.call(feglm, c(given, family = panel$family, glm.tol = 1e-12, glm.iter = 100))
  plain <- ssc(K.adj = FALSE)
  two_way <- vcov_cluster(~firm + year, vcov_fix = FALSE)
  covariances <- list(
    "classical" = list("iid", if (linear) ssc() else plain),
    "HC0" = list("hetero", ssc(K.adj = FALSE, G.adj = FALSE)),
    "HC1" = list("hetero", ssc()),
    "HC0 by firm" = list(~firm, plain),
    "HC1 by firm" = list(~firm, ssc()),
    "HC1 by market" = list(~market, ssc()),
    "HC0 two-way" = list(two_way, ssc(K.adj = FALSE, G.df = "conventional")),
    "HC1 two-way" = list(two_way, ssc()))
  under <- function(covariance) {
    # A two-way covariance that is not positive definite is compared as it is.
    summarised <- function(fit) suppressWarnings(summary(fit, vcov = covariance[[1]], ssc = covariance[[2]]))
    wald_f <- function(stage) {
      own <- grep("^z", names(coef(stage)))
      drop(coef(stage)[own] %*% solve(summarised(stage)$cov.scaled[own, own], coef(stage)[own])) / length(own)
    }
    second <- summarised(model)
    list(errors = as.list(suppressWarnings(sqrt(diag(second$cov.scaled)))), df = degrees_freedom(second, "t"),
         first_stage = unname(lapply(model$iv_first_stage, wald_f)))
  }
  shares <- if (linear) r2(model, c("r2", "wr2"))
  if (length(model$iv_first_stage)) {  # fixest's R2 is that of the regression on fitted values
    left <- sum(resid(model)^2 * (if (panel$weighted) data$w else 1))
    shares <- 1 - left / c(model$ssr_null, if (is.null(model$ssr_fe_only)) NA else model$ssr_fe_only)
  }
  list(coef = as.list(coef(model)), nobs = nobs(model), r2 = unname(as.list(shares)),
       df_resid = degrees_freedom(summary(model, vcov = "iid"), "resid"),
       covariances = lapply(covariances, under))
}

results <- lapply(jsonlite::read_json("panels.json"), fit_panel)
jsonlite::write_json(results, "results.json", auto_unbox = TRUE, digits = NA, na = "null", null = "null")
