//! The linear program behind resource prices.
//!
//! It finds the cheapest mix of packing options that covers a demand, if fractions of nodes could
//! be bought. The dual solution says what one unit of each resource is worth. A *row* is one
//! resource of the demand, and a *line* is one row of the simplex tableau.
//!
//! A row whose amounts are negative is a commitment: options use it up, and its demand is the negative
//! of what is left. Its unit price says what that cover would be worth to other nodes.

use smallvec::SmallVec;

/// One packing option: its price, and what it supplies in each row.
pub struct Supply {
    pub price: f64,
    pub amounts: SmallVec<[f64; 6]>,
}

#[derive(Clone, Debug, Default)]
pub struct Mix {
    /// What one unit of each row is worth.
    pub unit_prices: Vec<f64>,
    /// For each row, the share of the mix's supply that is demanded, from 0 to 1.
    pub utilization: Vec<f64>,
    /// The number of nodes in the mix.
    pub nodes: f64,
    pub price: f64,
}

const EPSILON: f64 = 1e-10;
const MAX_PIVOTS: usize = 60;

/// Runs the simplex method on the dual, which has only one variable per row and is feasible at
/// zero.
pub fn cheapest_mix(supplies: &[Supply], demand: &[f64]) -> Mix {
    let rows = demand.len();
    let width = rows + 1;
    // Demands are whole numbers, and each is scaled to 1 here. A row that nothing supplies cannot
    // be covered, so it is left out.
    let is_used =
        |row: usize| demand[row] >= 0.5 && supplies.iter().any(|supply| supply.amounts[row] > 0.0);
    let scale_of = |row: usize| {
        if is_used(row) {
            return 1.0 / demand[row];
        }
        let largest_draw = supplies.iter().map(|supply| -supply.amounts[row]).fold(0.0, f64::max);
        if largest_draw > 0.0 && demand[row] <= 0.0 { 1.0 / largest_draw } else { 0.0 }
    };
    let scale: Vec<_> = (0..rows).map(scale_of).collect();

    // The tableau has one line for each option, and then the objective.
    let mut tableau = Vec::with_capacity((supplies.len() + 1) * width);
    for supply in supplies {
        let scaled = supply.amounts.iter().zip(&scale).map(|(amount, scale)| amount * scale);
        tableau.extend(scaled.chain([supply.price]));
    }
    let options = tableau.len() / width;
    let objective = |row: usize| if is_used(row) { -1.0 } else { -demand[row] * scale[row] };
    tableau.extend((0..rows).map(objective).chain([0.0]));
    // The variables `0..rows` are the unit prices. The others are the options' slack variables.
    let mut nonbasic: Vec<_> = (0..rows).collect();
    let mut basic: Vec<_> = (rows..rows + options).collect();

    for _ in 0..MAX_PIVOTS {
        let objective = &tableau[options * width..][..rows];
        let steepest = (0..rows).min_by(|a, b| objective[*a].total_cmp(&objective[*b]));
        let Some(column) = steepest.filter(|column| objective[*column] < -EPSILON) else { break };
        let ratio = |line: &usize| tableau[line * width + rows] / tableau[line * width + column];
        let limiting = (0..options).filter(|line| tableau[line * width + column] > EPSILON);
        let Some(line) = limiting.min_by(|a, b| ratio(a).total_cmp(&ratio(b))) else { break };
        pivot(&mut tableau, width, line, column);
        std::mem::swap(&mut nonbasic[column], &mut basic[line]);
    }

    let price = tableau[options * width + rows];
    let mut mix = Mix { unit_prices: vec![0.0; rows], price, ..Mix::default() };
    for (line, &variable) in basic.iter().enumerate() {
        if variable < rows {
            mix.unit_prices[variable] = tableau[line * width + rows].max(0.0) * scale[variable];
        }
    }
    let mut supplied = vec![0.0; rows];
    for (column, variable) in nonbasic.iter().enumerate() {
        let Some(supply) = variable.checked_sub(rows).and_then(|option| supplies.get(option))
        else {
            continue;
        };
        let count = tableau[options * width + column].max(0.0);
        for (sum, amount) in supplied.iter_mut().zip(&supply.amounts) {
            *sum += count * amount;
        }
        mix.nodes += count;
    }
    mix.utilization = demand
        .iter()
        .zip(supplied)
        .map(|(demand, supplied)| (demand / supplied.max(EPSILON)).min(1.0))
        .collect();
    mix
}

fn pivot(tableau: &mut [f64], width: usize, line: usize, column: usize) {
    let inverse = 1.0 / tableau[line * width + column];
    let mut pivot_line: SmallVec<[f64; 8]> =
        tableau[line * width..][..width].iter().map(|cell| cell * inverse).collect();
    pivot_line[column] = inverse;
    for cells in tableau.chunks_exact_mut(width) {
        let factor = std::mem::take(&mut cells[column]);
        for (cell, pivot_cell) in cells.iter_mut().zip(&pivot_line) {
            *cell -= factor * pivot_cell;
        }
    }
    tableau[line * width..][..width].copy_from_slice(&pivot_line);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mixes_the_two_options_that_bracket_the_demand() {
        let supplies = [(4.0, [4.0, 8.0]), (5.0, [4.0, 16.0]), (8.0, [4.0, 32.0])]
            .map(|(price, amounts)| Supply { price, amounts: amounts[..].into() });
        let close = |found: &[f64], expected: &[f64]| {
            found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-9)
        };

        let between = cheapest_mix(&supplies, &[8.0, 24.0]);
        assert!(close(&[between.price, between.nodes], &[9.0, 2.0]), "{between:?}");
        assert!(close(&between.unit_prices, &[0.75, 0.125]), "{between:?}");

        let beyond = cheapest_mix(&supplies, &[8.0, 4.0]);
        assert!(close(&beyond.unit_prices, &[1.0, 0.0]), "{beyond:?}");
        assert!(close(&beyond.utilization, &[1.0, 0.25]), "{beyond:?}");
    }

    #[test]
    fn cover_is_worth_what_it_spares_while_it_is_scarce() {
        let supplies = [(1.0, [4.0, -2.0]), (5.0, [4.0, 0.0])]
            .map(|(price, amounts)| Supply { price, amounts: amounts[..].into() });
        for (left, price, worth) in [(0.0, 15.0, 2.0), (4.0, 7.0, 2.0), (10.0, 3.0, 0.0)] {
            let mix = cheapest_mix(&supplies, &[12.0, -left]);
            assert_eq!((mix.price, mix.unit_prices[1]), (price, worth), "{left}");
        }
    }
}
